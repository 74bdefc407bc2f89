"""One training step, and the state that a checkpoint keeps."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gaitdef.model.network.layers import GaitDef
from gaitdef.model.runtime.runner import select_fastest_dtype
from gaitdef.training.fit.augment import augment_batch
from gaitdef.training.fit.losses import LOSS_NAMES, Objective
from gaitdef.training.fit.sampler import Sampler
from gaitdef.training.recipe import Optimiser

EAGER_STEPS = 3  # steps before the CUDA graph is recorded, to compile and to allocate the optimiser's state


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring every singular value of a stack of wide matrices near 1, by Newton-Schulz (Jordan et al., 2024)."""
    x: Tensor = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    x = x if select_fastest_dtype(x.device) == torch.float32 else x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """The Muon optimiser, for convolution kernels.

    PyTorch's version takes only 2-D weights, and reads the learning rate on the host, which a CUDA graph cannot record.
    """

    MOMENTUM = 0.95

    def __init__(self, kernels: list[nn.Parameter], rate: Tensor, weight_decay: float) -> None:
        super().__init__(kernels, {"lr": rate, "weight_decay": weight_decay})
        for kernel in kernels:
            self.state[kernel]["momentum"] = torch.zeros_like(kernel)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        kernels, rate = group["params"], group["lr"]
        gradients, momenta = [k.grad for k in kernels], [self.state[k]["momentum"] for k in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - self.MOMENTUM)
        directions = [d.flatten(1) for d in torch._foreach_lerp(gradients, momenta, self.MOMENTUM)]
        # Zero-pad the updates to one size and orthogonalise them as one batch. The padding does not change the result.
        stack = rate.new_zeros(len(kernels), *(max(d.shape[axis] for d in directions) for axis in (0, 1)))
        for padded, direction in zip(stack, directions, strict=True):
            padded[: len(direction), : direction.shape[1]] = direction
        torch._foreach_mul_(kernels, 1 - rate * group["weight_decay"])
        for kernel, direction, update in zip(kernels, directions, orthogonalise(stack).float() * rate, strict=True):
            rows, columns = direction.shape
            kernel.sub_(update[:rows, :columns].reshape(kernel.shape), alpha=0.2 * max(rows, columns) ** 0.5)


def build_optimisers(model: nn.Module, config: Optimiser, device: torch.device) -> list[torch.optim.Optimizer]:
    """Muon, scaled to AdamW's step size, for the blocks' kernels if asked; AdamW for the rest."""
    kernels, decayed, free = (list[nn.Parameter]() for _ in range(3))
    for name, parameter in model.named_parameters():
        if config.kind == "muon" and ".blocks." in name and parameter.ndim > 1:
            kernels.append(parameter)
        else:
            (decayed if parameter.ndim else free).append(parameter)
    rate = torch.tensor(config.rate, device=device)
    groups = [{"params": decayed, "weight_decay": config.weight_decay}, {"params": free, "weight_decay": 0.0}]
    adam = torch.optim.AdamW(groups, rate, fused=True, capturable=device.type == "cuda")
    return [adam, Muon(kernels, rate, config.weight_decay)] if kernels else [adam]


def compute_learning_rate(config: Optimiser, iteration: int, progress: float) -> float:
    rising = (iteration + 1) / (config.warm_up + 1)
    falling = (1 - progress) / max(1 - config.constant, 1e-9)
    return config.rate * max(0.0, min(1.0, rising, falling))


class Trainer:
    """On one GPU, sampling, augmentation, the compiled pass and the update replay as a single CUDA graph."""

    def __init__(self, net: GaitDef, sampler: Sampler) -> None:
        self.sampler, self.recipe, self.device = sampler, sampler.recipe, sampler.device
        self.objective = Objective(net, sampler.class_count, self.recipe.batch.walks, self.recipe.loss).to(self.device)
        self.objective.train()
        self.optimisers = build_optimisers(self.objective, self.recipe.optimiser, self.device)
        self.on_gpu = self.device.type == "cuda"
        # On a CPU, oneDNN's bfloat16 gradient of a 3-D kernel is wrong for short clips. The profile stream is 2-D.
        is_supported = self.on_gpu or list(self.recipe.network.streams) == ["profile"]
        is_faster = select_fastest_dtype(self.device) != torch.float32
        self.uses_bfloat16 = self.recipe.precision == "bfloat16" and is_supported and is_faster
        self.forward: Callable[..., Tensor] = self.objective
        if self.on_gpu:
            self.forward = torch.compile(self.objective, dynamic=False)
            self.stream = torch.cuda.Stream()  # a graph cannot be recorded on the default one
        self.losses = torch.zeros(len(LOSS_NAMES), device=self.device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.steps = 0

    def take_step(self, rate: float) -> Tensor:
        """Take one step. Returns the losses of `LOSS_NAMES` in a device tensor that the next step reuses."""
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"].fill_(rate)
        if not self.on_gpu or dist.is_initialized():
            self.update_weights()
        elif self.steps < EAGER_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(self.stream):
                self.update_weights()
            torch.cuda.synchronize()
        else:
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.update_weights()
            self.graph.replay()
        self.steps += 1
        return self.losses

    def update_weights(self) -> None:
        draw = self.sampler.draw_batch()
        masks, field = augment_batch(draw, self.recipe)
        self.objective.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16, cache_enabled=False):
            losses = self.forward(masks, field, draw.classes)
        losses.sum().backward()
        self.losses.copy_(losses.detach())
        if dist.is_initialized():  # each process drew its own batch
            for shared in (self.losses, *(p.grad for p in self.objective.parameters() if p.grad is not None)):
                dist.all_reduce(shared.div_(dist.get_world_size()))
        for optimiser in self.optimisers:
            optimiser.step()

    def get_state(self) -> dict[str, Any]:
        return {"weights": self.objective.state_dict(), "optimisers": [o.state_dict() for o in self.optimisers]}

    def load_state(self, state: dict[str, Any]) -> None:
        self.objective.load_state_dict(state["weights"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
