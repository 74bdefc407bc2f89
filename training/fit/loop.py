"""The training loop: budget, progress, curves and checkpoints."""

import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from rich.progress import Progress
from torch.utils.tensorboard import SummaryWriter

from gaitdef.training.data.corpus import DataError
from gaitdef.training.data.datasets import console
from gaitdef.training.fit.losses import LOSS_NAMES
from gaitdef.training.fit.trainer import EAGER_STEPS, Trainer, compute_learning_rate

CHECKPOINT_SECONDS = 60.0
STEPS_PER_LOSS_READ = 50  # GPU steps between reads of the loss, since each read makes the host wait


class Loop:
    """Runs training to its budget. A checkpoint in `run_directory` is resumed, and must be of the same `run`."""

    def __init__(self, trainer: Trainer, run_directory: Path, run: str) -> None:
        self.trainer, self.recipe, self.run = trainer, trainer.recipe, run
        self.run_directory, self.checkpoint = run_directory, run_directory / "checkpoint.pt"
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.iteration, self.seconds, self.losses = 0, 0.0, dict[str, float]()
        if self.checkpoint.exists():
            saved = torch.load(self.checkpoint, trainer.device, weights_only=True)
            if saved["run"] != run:
                raise DataError(
                    f"{run_directory} holds a run with another recipe, start or data. Give a new --out directory."
                )
            trainer.load_state(saved)
            self.iteration, self.seconds, self.losses = saved["iteration"], saved["seconds"], saved["losses"]
            console.print(f"Resuming at iteration {self.iteration}.")

    @property
    def progress(self) -> float:
        minutes = self.recipe.minutes
        return self.seconds / (60 * minutes) if minutes else self.iteration / self.recipe.iterations

    def run_steps(self) -> None:
        if self.rank:
            while self.progress < 1:
                self.take_steps()
            return
        saved = time.monotonic()
        with (
            SummaryWriter(self.run_directory, purge_step=self.iteration + 1) as writer,
            Progress(console=console) as bar,
        ):
            task = bar.add_task("Training", total=1)
            while self.progress < 1:
                self.take_steps()
                writer.add_scalar("rate", self.rate, self.iteration)
                for name, value in self.losses.items():
                    writer.add_scalar(f"loss/{name}", value, self.iteration)
                losses = ", ".join(f"{name} {value:.3f}" for name, value in self.losses.items())
                line = f"Iteration {self.iteration}: {losses}"
                bar.update(task, completed=self.progress, description=line)
                if self.progress >= 1 or time.monotonic() - saved > CHECKPOINT_SECONDS:
                    self.save_checkpoint()
                    saved = time.monotonic()
                    console.print(line)

    @property
    def rate(self) -> float:
        return compute_learning_rate(self.recipe.optimiser, self.iteration, self.progress)

    def take_steps(self) -> None:
        """Take a few steps, and stop the run if their loss is not a number."""
        trainer = self.trainer
        is_compiling = trainer.on_gpu and trainer.steps <= EAGER_STEPS
        step_count = STEPS_PER_LOSS_READ if trainer.on_gpu and not is_compiling else 1
        if not self.recipe.minutes:
            step_count = min(step_count, self.recipe.iterations - self.iteration)
        started, total = time.monotonic(), torch.zeros_like(trainer.losses)
        for _ in range(step_count):
            # Seed each step separately, so that a resumed run draws the same batches as an uninterrupted one.
            torch.manual_seed(
                np.random.SeedSequence([self.recipe.seed, self.rank, self.iteration]).generate_state(1)[0]
            )
            total += trainer.take_step(self.rate)
            self.iteration += 1
        if not total.isfinite().all():
            raise DataError(
                f"The loss is not a number by iteration {self.iteration}, so training has stopped. "
                "Lower optimiser.rate, or set precision to float32."
            )
        self.losses = dict(zip(LOSS_NAMES, (total / step_count).tolist(), strict=True))
        elapsed_seconds = torch.tensor(0.0 if is_compiling else time.monotonic() - started, device=trainer.device)
        if dist.is_initialized():  # use the first process's time, so that all processes stop at the same step
            dist.broadcast(elapsed_seconds, 0)
        self.seconds += elapsed_seconds.item()

    def save_checkpoint(self) -> None:
        position = {"run": self.run, "iteration": self.iteration, "seconds": self.seconds, "losses": self.losses}
        partial = self.checkpoint.with_suffix(".partial")
        torch.save(self.trainer.get_state() | position, partial)
        partial.replace(self.checkpoint)
