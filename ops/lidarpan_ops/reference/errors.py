"""The error for a computation that has no reference form."""


class MissingReferenceError(NotImplementedError):
    """Raised in `ReferenceMode` for `subject`, an operator or one of its options."""

    def __init__(self, subject: str) -> None:
        super().__init__(f"{subject} has no form in plain PyTorch or standard ONNX")
