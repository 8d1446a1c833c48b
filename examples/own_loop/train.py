"""A plain PyTorch training loop. Arguments are config overrides, such as data.sources=/data/kitti train.steps=500."""

import sys
from itertools import chain, islice, repeat

import torch
from torch.utils.data import DataLoader

import lidarpan

settings = lidarpan.load_settings("lidarmultinet-tiny", "train.steps=200", "data.simulator.val_frames=4", *sys.argv[1:])
device = "cuda" if torch.cuda.is_available() else "cpu"
model = lidarpan.build_model(settings).to(device)
dataset = lidarpan.build_dataset(settings, "train")
loader = DataLoader(dataset, settings.train.batch_size, shuffle=True, collate_fn=lidarpan.collate_samples)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

for step, batch in enumerate(islice(chain.from_iterable(repeat(loader)), settings.train.steps)):
    losses = model.compute_batch_losses(batch.to(device))  # {task: {term: value}}
    loss = sum(value for terms in losses.values() for value in terms.values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")

lidarpan.save_model(model, "model.safetensors")
print(f"mIoU {lidarpan.evaluate_model(model, settings)['semantic/mIoU']:.3f}")

predictor = lidarpan.load("model.safetensors")
result = predictor(lidarpan.build_dataset(settings, "val")[0])
print(f"{len(result.boxes)} boxes, {len(result.semantic)} point labels")
