extends: lidarmultinet-tiny

data:
  sources: [{type: "crates:Crates"}]

train:
  validations: 1
