"""A user's solver, with the stages that controllers need."""

from typing import Any

import equinox as eqx
from jax import Array

from qhtjax.models.adaptive.beam import BeamCountsStage
from qhtjax.models.adaptive.phased import measure_at_any_phase
from qhtjax.models.adaptive.steered import DisplacedCountsStage, RebuiltCountsStage, RebuiltMap
from qhtjax.models.adaptive.switched import BlockCountsStage
from qhtjax.solvers.bin_map import AbstractBinMap, Structure
from qhtjax.solvers.chain import split
from qhtjax.solvers.currents import measure
from qhtjax.solvers.generator import Generator
from qhtjax.solvers.solver import AbstractBinSolver, Bin
from qhtjax.solvers.splitting import Splitting
from qhtjax.solvers.stages import AbstractStage
from qhtjax.solvers.survey import Survey

FEW_LEVELS = 4  # up to which each lane may have superoperators of its own


class AdaptiveSolver(AbstractBinSolver):
    """Builds the maps of a resolved solver `inner`, to be filled in by `steer`.

    Attributes:
        blocks: The number of joint states of the finite-state controllers.
        phased: The currents whose phase a general controller sets.
        displaces: Whether a general controller sets a local oscillator.
    """

    max_counts: int | None = eqx.field(static=True)
    inner: AbstractBinSolver = eqx.field(static=True)
    blocks: int = eqx.field(static=True)
    phased: tuple[int, ...] = eqx.field(static=True)
    displaces: bool = eqx.field(static=True)

    @property
    def steps(self) -> int:
        return self.inner.steps

    @property
    def positive(self) -> bool:
        return self.inner.positive

    @property
    def allowed_error(self) -> float:
        return self.inner.allowed_error

    @property
    def slices(self) -> bool:
        return self.inner.slices

    def tabulates_counts(self, structure: Structure) -> bool:
        return structure.tabulate and not self.displaces

    def resolve(self, survey: Survey | None, structure: Structure, dtype: Any) -> "AdaptiveSolver":
        return self

    def status(self, survey: Survey, structure: Structure) -> Array:
        return self.inner.status(survey, structure)

    def build(self, bin: Bin, structure: Structure) -> AbstractBinMap:
        if isinstance(self.inner, Splitting):
            return self.inner.build(bin, structure, self._link)
        if self.phased or self.displaces:
            return RebuiltMap(bin.at(0.5), self.inner, structure)
        return self.inner.build(bin, structure)

    def _link(
        self,
        generator: Generator,
        structure: Structure,
        slices: Generator | None = None,
        bases: tuple = (),
    ) -> AbstractBinMap:
        measured, groups = generator.measured, None
        if self.phased:
            groups = [
                measure_at_any_phase(measured, channels.start, structure)
                if channels.start in self.phased
                else measure(measured, channels, structure)
                for channels in structure.channels_by_detector
            ]
        counts = self._counts(generator, structure, slices)
        return split(generator, structure, groups=groups, counts=counts, slices=slices)

    def _counts(
        self, generator: Generator, structure: Structure, slices: Generator | None
    ) -> AbstractStage | None:
        most = structure.max_counts
        if not self.displaces:
            tabulate = self.blocks > 1 and structure.tabulate
            return BlockCountsStage.of(generator, self.blocks, most, slices) if tabulate else None
        if slices is None and type(generator) is Generator and generator.dimension <= FEW_LEVELS:
            stage = DisplacedCountsStage.of(generator, most)
            return BeamCountsStage.of(stage) if generator.dimension == 1 else stage
        return RebuiltCountsStage(generator, structure, slices)
