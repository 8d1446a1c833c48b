"""AdamW, SGD, or Muon with AdamW, on a schedule that is a function of the step alone."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lidarpan.errors import ConfigError
from lidarpan.models.layers import ConvNormAct
from lidarpan.training.muon import Muon
from lidarpan.training.settings import TrainSettings


def _get_learning_rate_scales(model: nn.Module, scales_by_module: Mapping[str, float]) -> dict[Tensor, float]:
    """Return the factor of each parameter of `model` that is in one of the modules named by `scales_by_module`."""
    scales: dict[Tensor, float] = {}
    for module_name, scale in sorted(scales_by_module.items()):  # so that a nested module overrides its parent
        parameters = [parameter for name, parameter in model.named_parameters() if f".{module_name}." in f".{name}"]
        if not parameters:
            raise ConfigError(f"the model has no module '{module_name}'.", key="train.learning_rate_scales")
        scales |= dict.fromkeys(parameters, scale)
    return scales


class Optimizer:
    def __init__(self, model: nn.Module, settings: TrainSettings, total_steps: int) -> None:
        self.settings = settings
        self.total_steps = total_steps
        self.restart_step = total_steps
        """The step at which the schedule ends, and starts again for the remaining steps."""
        scales = _get_learning_rate_scales(model, settings.learning_rate_scales)
        hidden_layers = [module for module in model.modules() if isinstance(module, ConvNormAct)]
        output_axes = {
            module.layer.weight: module.output_axis for module in hidden_layers if settings.optimizer == "muon"
        }
        self._muon = Muon(
            {weight: output_axes[weight] for weight in output_axes if weight.requires_grad}, settings.weight_decay
        )
        self._parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad and parameter not in output_axes
        ]
        self._parameters.sort(key=lambda parameter: parameter.ndim <= 1)  # the order of the stored state
        grouped_parameters = defaultdict[tuple[float, float], list[Tensor]](list)
        for parameter in self._parameters:
            grouped_parameters[scales.get(parameter, 1), settings.weight_decay * (parameter.ndim > 1)].append(parameter)
        groups = [
            {"params": parameters, "scale": scale, "weight_decay": weight_decay}
            for (scale, weight_decay), parameters in grouped_parameters.items()
        ]
        self._optimizer: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            self._optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)
        else:
            self._optimizer = torch.optim.AdamW(groups, fused=True)
        # torch creates state at a parameter's first gradient, but a checkpoint must hold all of it.
        for parameter in self._parameters:
            state = self._optimizer.state[parameter]
            if settings.optimizer == "sgd":
                state["momentum_buffer"] = torch.zeros_like(parameter)
            else:
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
                state["step"] = parameter.new_zeros(())

    def compute_schedule(self, step: int) -> tuple[float, float]:
        """Return the learning rate at `step`, and the momentum, which a one-cycle schedule varies inversely to it."""
        step_count = self.restart_step
        if self.restart_step <= step < self.total_steps:
            step -= self.restart_step
            step_count = self.total_steps - self.restart_step
        progress = step / step_count
        warmup = self.settings.warmup
        phase = progress / warmup if progress < warmup else (1 - progress) / (1 - warmup)
        cosine_factor = (1 - math.cos(math.pi * phase)) / 2
        if self.settings.schedule != "one_cycle":
            decay = cosine_factor if self.settings.schedule == "cosine" else phase**0.9
            factor = min((step + 1) / (warmup * step_count), 1) if progress < warmup else decay
            return self.settings.learning_rate * factor, 0.9
        return self.settings.learning_rate * (
            0.1 + 0.9 * cosine_factor if progress < warmup else cosine_factor
        ), 0.95 - 0.1 * cosine_factor

    @torch.no_grad()
    def step(self, step: int, is_finite: Tensor) -> None:
        """Apply the update of `step`. Nothing changes unless `is_finite`, a bool tensor on the device, is true."""
        learning_rate, momentum = self.compute_schedule(step)
        for group in self._optimizer.param_groups:
            group.update(lr=learning_rate * group["scale"], momentum=momentum, betas=(momentum, 0.99))
        self._optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]  # as GradScaler skips a step
        self._optimizer.step()
        self._muon.step(learning_rate, is_finite)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state tensors, not copies, keyed by optimizer index, parameter index and name."""
        tensors = {
            f"0.{index}.{name}": value
            for index, parameter in enumerate(self._parameters)
            for name, value in self._optimizer.state[parameter].items()
        }
        return tensors | {
            f"1.{index}.momentum_buffer": value for index, value in enumerate(self._muon.momentum_buffers)
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy `tensors`, keyed as in `state_dict`, into the state."""
        state = self.state_dict()
        for name, value in tensors.items():
            state[name].copy_(value)
