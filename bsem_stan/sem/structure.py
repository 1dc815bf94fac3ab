"""The matrices of one level, as the Stan program builds them."""

from bsem_stan._types import Array
from bsem_stan.sem.cells import Cells, matrix_cells
from bsem_stan.sem.matrices import Layout
from bsem_stan.sem.parameter_block import ParameterBlock

STAN_NAMES = {"lambda_": "Lambda", "kappa": "Kappa", "beta": "Beta", "gamma": "Gamma"}


class Structure:
    """The matrices of one level, and the cheapest way to the items' covariance.

    `structure.stan.j2` renders it.

    Attributes:
        psi: How the latents' covariance is built: "none", "diagonal", "correlation"
            (one LKJ block), "cholesky" or "singular".
        theta: How the residuals' is: "woodbury" (diagonal and positive), "diagonal", "full",
            "total" (what is left of the items' covariance), or see `keep_residual_root`.
    """

    def __init__(self, layout: Layout, parameters: ParameterBlock, *, centred: bool) -> None:
        # With two levels, the names of the data and the sizes end in the level's letter.
        self.suffix = ("_w", "_b")[layout.level - 1] if len(layout.table.levels) > 1 else ""
        coordinates = parameters.coordinates
        self.layout = layout
        self.cells = matrix_cells(layout, coordinates, centred=centred)
        psi, theta = self.cells["psi"], self.cells["theta"]
        size, latents = layout.shapes["lambda_"]
        own = [b for b in coordinates.constrained_blocks if b.variances[0].level == layout.level]
        self.checked = {
            layout.place(b.variances[0].lhs, "~~", b.variances[0].lhs).matrix for b in own
        }
        last = coordinates.matrices[-1] if coordinates.matrices else None
        spanning = (
            last is not None
            and last.name == "factor"
            and not last.wishart
            and len(coordinates.table.levels) == 1
            and (len(last.blocks), last.size) == psi.source.shape[:2]
        )
        if not latents:
            self.psi = "none"
        elif not psi.diagonal.used.all():
            self.psi = "singular"
        else:
            self.psi = "diagonal" if psi.is_diagonal else "correlation" if spanning else "cholesky"
        if self.psi == "correlation":
            del parameters.parts["factor"]  # its Cholesky factor is used as it is
        low_rank = self.psi not in ("none", "singular") and theta.diagonal.used.all()
        self.theta = "full" if not theta.is_diagonal else "diagonal"
        if self.theta == "diagonal" and low_rank and latents < size:
            self.theta = "woodbury"
        if coordinates.without and coordinates.without.variances[0].level == layout.level:
            self.theta = "total"
        self.unit_psi = bool((psi.diagonal.fixed == 1).all() and not psi.diagonal.weight.any())

    def keep_residual_root(self, parameters: ParameterBlock) -> None:
        """Work from the sampled Cholesky factor, if one block holds all residuals.

        `theta` is then "wishart" or "correlation", and Theta itself is never formed.
        """
        groups, size, _ = self.cells["theta"].source.shape
        last = next((a for a in parameters.arrays if a.name == list(parameters.parts)[-1]), None)
        whole = last and (last.name, len(last.blocks), last.size) == ("residual", groups, size)
        if last and whole and self.theta == "full" and self.psi not in ("none", "singular"):
            del parameters.parts["residual"]
            self.theta = "wishart" if last.wishart else "correlation"

    @property
    def filled(self) -> dict[str, Cells]:
        """The vectors and matrices that the program fills from `free`, by their Stan names."""
        cells = self.cells
        filled = {"nu": cells["nu"]}
        for name in ("alpha", "lambda_", "kappa", "beta", "gamma"):
            if cells[name] or (name == "lambda_" and self.psi != "none"):
                filled[STAN_NAMES.get(name, name)] = cells[name]
        if self.psi in ("cholesky", "singular"):
            filled["Psi"] = cells["psi"]
        elif self.psi != "none" and not self.unit_psi:
            filled["psi"] = cells["psi"].diagonal
        if self.theta in ("woodbury", "diagonal", "correlation"):
            filled["theta"] = cells["theta"].diagonal
        elif self.theta == "full":
            filled["Theta"] = cells["theta"]
        return filled

    def data(self) -> dict[str, Array]:
        """Return the Stan data, each with a row for each group."""
        data: dict[str, Array] = {}
        for name, cells in self.filled.items():
            data |= cells.data(name + self.suffix)
        for name in self.padded:
            data[f"{name}{self.suffix}_padding"] = 1.0 - self.cells[name.lower()].diagonal.used
        return data

    @property
    def padded(self) -> list[str]:
        """The matrices that need a check of their own for being positive definite."""
        unfactored = {"Psi": self.psi == "singular", "Theta": self.theta == "full"}
        return [name for name in unfactored if unfactored[name] and name.lower() in self.checked]
