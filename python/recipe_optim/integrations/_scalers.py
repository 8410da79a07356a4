"""One loss scale for all of a framework's optimizers, since it scales a loss without saying whose that is."""

from ..optimizer import RecipeOptimizer


def share_one_scaler(optimizers: list[RecipeOptimizer]) -> RecipeOptimizer:
    """Gives the optimizer that scales losses from now on: the first that has a `[scaler]`, if any has."""
    lead = next((optimizer for optimizer in optimizers if optimizer.recipe["scaler"]), optimizers[0])
    for optimizer in optimizers if lead.recipe["scaler"] else ():
        scaler = optimizer._controller.scaler
        if optimizer is not lead and (scaler is None or scaler is not lead._controller.scaler):
            optimizer.share_scaler(lead)
    return lead
