"""Keeps the ranks' agreement up to date as parameters change."""

from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from .._config.hypers import without_precedence
from .._config.recipe import Recipe
from .._config.values import Settings
from .._torch.distributed import mesh_group, mesh_ranks
from ..errors import ParameterError
from .layout import ParamLayout
from .ranks import Ranks, agree_with_ranks


def _is_per_run(recipe: Recipe, key: str) -> bool:
    return without_precedence(key) in recipe.per_run


class RankAgreement:
    """What the ranks last agreed on. They compare again only when this rank's parameters have changed."""

    def __init__(self) -> None:
        self.ranks: Ranks | None = None
        self._held: object = None
        self._per_run: object = None

    def group(self, given: dist.ProcessGroup | None, params: list[Tensor]) -> dist.ProcessGroup | None:
        """The ranks that step together: the user's `process_group`, or else the parameters' device mesh."""
        if self.ranks is not None and (given is not None or self.ranks.mesh == mesh_ranks(params)):
            return self.ranks.group
        return given if given is not None else mesh_group(params)

    def update(
        self,
        given: dist.ProcessGroup | None,
        recipe: Recipe,
        params: list[Tensor],
        layouts: list[ParamLayout],
        settings: list[Settings],
        together: bool,
        invalidate: Callable[[], None],
    ) -> Ranks | None:
        """`together`: every rank is making this call. `invalidate` is called before the agreement changes."""
        mesh = mesh_ranks(params)
        if mesh is None and given is None:
            self.ranks = None
            return None
        held = (mesh, [(layout.label, layout.spec["shape"], layout.spec["dtype"]) for layout in layouts])
        shared = {key: value for own in settings for key, value in own if _is_per_run(recipe, key)}
        per_run = list(shared.items()), recipe.per_run and recipe.tables
        if self.ranks is None or together or held != self._held:
            if self.ranks is not None and given is not None and not together:
                raise ParameterError(
                    "the trainable parameters have changed, and the other ranks of `process_group` do not know. "
                    "Call opt.rebind(model) on every rank"
                )
            group = self.group(given, params)
            assert group is not None
            values, specs = [dict(own) for own in settings], [layout.spec for layout in layouts]
            invalidate()
            self.ranks = agree_with_ranks(group, mesh or [dist.get_rank()], recipe.tables, recipe.rules, values, specs)
            self._held, self._per_run = held, per_run
        elif per_run != self._per_run:
            # Every rank makes such a change, so what the others' groups had is out of date.
            for others in (self.ranks.earlier_groups, self.ranks.later_groups):
                others[:] = [[pair for pair in own if not _is_per_run(recipe, pair[0])] + per_run[0] for own in others]
            self._per_run = per_run
        return self.ranks
