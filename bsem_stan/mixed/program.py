"""The Stan program of a mixed model, its data, and the way back to the user's units."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg

from bsem_stan._types import Array
from bsem_stan.mixed.guide import find_guide
from bsem_stan.mixed.outcome_data import count_data, gaussian_data
from bsem_stan.mixed.plan import Plan
from bsem_stan.mixed.priors import GroupPriors, Priors
from bsem_stan.mixed.start import with_start
from bsem_stan.mixed.structure import Factor, Structure, consecutive
from bsem_stan.stan.prior_vector import PriorVector
from bsem_stan.stan.program import Program, render

_CENTRAL = np.array([0.16, 0.5, 0.84])
_CLEAR_OF_ZERO = 20.0  # the log-likelihood ratio from which an SD's posterior stays away from 0
_STRETCH = 7.0  # the template's sd_power for the other SDs
_COSTLY_TERMS = 3000  # cells, levels or products in the likelihood
_GUIDED = ("information_", "score_", "coupling_", "step_slope")  # data that the guide supplies


def _to_user(priors: GroupPriors) -> Array:
    """Return the matrix that turns a level's effects in the program into the user's."""
    return priors.basis * [element.unit for element in priors.sds]


def _unguided(program: Program) -> Program:
    """Return the program in coordinates that suit the prior too; the guide's suit the posterior."""
    data, (inits,) = dict(program.data), program.inits
    data |= {key: 0 * value for key, value in data.items() if key.startswith(_GUIDED)}
    data["step_floor"] = np.ones(data["P"])
    if "sd_power" in data:
        data["sd_power"] = np.ones_like(data["sd_power"])
        inits = {**inits, "sd_stretched": data["sd_power"]}
    return replace(program, data=data, inits=(inits,))


class Translation:
    """One model in the sampler's coordinates."""

    def __init__(self, structure: Structure, plan: Plan, priors: Priors) -> None:
        plan.require_feasible()
        rescaled = {
            factor: factor.in_basis(_to_user(priors.groups[factor])) for factor in plan.factors
        }
        self.priors, self.plan = priors, plan.over(rescaled)
        self.structure = replace(structure, factors=self.plan.factors)
        self.groups = {rescaled[factor]: priors.groups[factor] for factor in plan.factors}
        self.numbers = {factor: number for number, factor in enumerate(self.groups, 1)}
        spans = consecutive([len(factor.effects) for factor in self.groups])
        self.spans = dict(zip(self.groups, spans, strict=True))
        self.coefficient = PriorVector("coefficient", priors.coefficients)
        self.dispersion = PriorVector(structure.dispersion or "", priors.dispersion)
        sds = (element for group in self.groups.values() for element in group.sds)
        self.group_sd = PriorVector("group_sd", tuple(sds))

        # Each prior as the normal that has its central 68%.
        quantiles = [element.scalar.quantile(_CENTRAL) for element in priors.coefficients]
        low, middle, high = np.reshape(quantiles, (-1, 3)).T
        spread = (high - low) / 2
        self.guide = find_guide(self.structure, priors.to_prior / spread[:, None], middle / spread)

        # Axes that each depend on one variance, as nearly as can be: unequal weights part them.
        total = np.zeros_like(self.guide.root)
        for rank, (variance, share) in enumerate(self._sensitivities(), 1):
            total += rank * variance * share.T @ share
        self.bounded = np.isfinite(self.coefficient.bounds).any(axis=0)
        axes = np.eye(len(total)) if self.bounded.any() else np.linalg.eigh(total)[1]
        self.prior_root = priors.to_prior @ self.guide.root @ axes
        # A coefficient with bounds gets an axis of its own, on which they are bounds again.
        alone = np.diag(np.linalg.norm(self.prior_root, axis=1))
        self.prior_root[self.bounded] = alone[self.bounded]
        self.beta_root = linalg.solve_triangular(priors.to_prior, self.prior_root)

    @cached_property
    def program(self) -> Program:
        """The program, with starting values from the guide."""
        structure, plan, guide = self.structure, self.plan, self.guide
        prior_guess = self.priors.to_prior @ guide.beta
        data: dict[str, Any] = {
            "P": len(guide.beta),
            "likelihood_power": 1.0,
            "prior_guess": prior_guess,
            "prior_root": self.prior_root,
            "log_det_root": np.linalg.slogdet(self.prior_root)[1],
        }
        steps = np.zeros(len(guide.beta))
        if self.bounded.any():
            bounds = (self.coefficient.bounds - prior_guess) / np.abs(np.diag(self.prior_root))
            data["step_lower"], data["step_upper"] = lower, upper = bounds
            margin = 0.25 * np.minimum(upper - lower, 1)
            steps = np.clip(steps, lower + margin, upper - margin)
        inits: dict[str, Any] = {"beta_z" if self.group_sd else "beta_step": steps}
        if self.dispersion:
            start = guide.dispersion / self.dispersion.elements[0].unit
            inits[self.dispersion.name] = self.dispersion.inside([start])
        if self.group_sd:
            self._add_factors(data, inits)
        for factor in plan.sampled:
            self._add_sampled(factor, data, inits)
        data |= self._outcome_data()
        for vector in (self.coefficient, self.dispersion, self.group_sd):
            data |= vector.data if vector else {}
        code = render(
            "mixed/mixed.stan.j2",
            family=structure.family.name,
            link=structure.family.link,
            coefficient=self.coefficient,
            dispersion=self.dispersion,
            group_sd=self.group_sd,
            bounded=self.bounded.any(),
            stretch="sd_guess" in data,
            correlated=range(1, data.get("T", 0) + 1),
            nested=[self.numbers[factor] for factor in plan.nested],
            crossed=[self.numbers[factor] for factor in plan.crossed],
            sampled=[self.numbers[factor] for factor in plan.sampled],
            around={
                self.numbers[f]: [self.numbers[g] for g in plan.around(f)] for f in plan.sampled
            },
        )
        counts = structure.family.name != "gaussian"
        terms = data["N"] if counts else data.get("G", 0) + data.get("N_ZtW", 0)
        program = Program(code=code, data=data, inits=(inits,), costly=terms >= _COSTLY_TERMS)
        if not self.group_sd:
            return program
        return replace(with_start(program, plan.sampled_effects), plain=_unguided(program))

    def read(self, stan: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the draws of each named parameter, and of each factor's sampled effects."""
        described = stan.get("coefficient", np.zeros((len(stan["lprior"]), 0)))
        beta = linalg.solve_triangular(self.priors.to_prior, described.T).T
        named = dict(zip(self.structure.fixed.names, beta.T, strict=True))
        for element in self.dispersion.elements:
            named[element.name] = element.unit * stan[element.name][:, 0]
        effects = {}
        for factor, span in self.spans.items():
            to_user = _to_user(self.groups[factor])
            root = to_user @ stan["Lambda"][:, span, span]
            sd = np.linalg.norm(root, axis=2)
            named |= dict(zip(factor.sd_names, sd.T, strict=True))
            for (a, b), name in factor.correlation_names.items():
                named[name] = (root[:, a] * root[:, b]).sum(axis=1) / (sd[:, a] * sd[:, b])
            if factor in self.plan.sampled:
                effects[factor.latent_name] = stan[f"u_{self.numbers[factor]}"] @ to_user.T
        return named, effects

    def legend(self) -> list[str]:
        """Return what the program's variables are to the user."""
        lines = self.coefficient.legend()
        for vector in (self.dispersion, self.group_sd):
            pairs = zip(vector.legend(), vector.elements, strict=True)
            lines += [f"{line}, in units of {element.unit:.6g}" for line, element in pairs]
        lines += [f"factor {number}: {factor.name}" for factor, number in self.numbers.items()]
        return [*lines, self.plan.describe()] if self.plan.factors else lines

    def _sensitivities(self) -> Iterator[tuple[float, Array]]:
        """Yield each effect's variance, and how each level's effect moves the guide's steps."""
        for factor in self.structure.factors:
            shares = (self.guide.sensitivity(factor) @ self.guide.root).swapaxes(0, 1)
            yield from zip(np.diag(self.guide.covariances[factor]), shares, strict=True)

    def _outcome_data(self) -> dict[str, Any]:
        if self.structure.family.name != "gaussian":
            return count_data(self.structure, self.guide.beta, self.beta_root)
        unit = self.dispersion.elements[0].unit if self.dispersion else 1.0
        return gaussian_data(self.structure, self.plan, self.guide.beta, self.beta_root, unit)

    def _add_factors(self, data: dict[str, Any], inits: dict[str, Any]) -> None:
        factors = self.plan.factors
        data |= {
            "F": len(factors),
            "J": [len(factor.levels) for factor in factors],
            "K": [len(factor.effects) for factor in factors],
            "first": [span.start + 1 for span in self.spans.values()],
        }
        covariance = linalg.block_diag(*self.guide.covariances.values())
        root = self.beta_root * (not self.bounded.any())
        shares = {factor: self.guide.sensitivity(factor) @ root for factor in factors}
        data["step_slope"] = np.vstack([(share**2).sum(axis=0) for share in shares.values()]).T
        of_groups = (
            (share * (self.guide.covariances[factor] @ share)).sum(axis=(0, 1))
            for factor, share in shares.items()
        )
        data["step_floor"] = np.maximum(1 - sum(of_groups), 1e-6)
        sd = np.sqrt(np.diag(covariance))
        if self.group_sd.constraint == "<lower=0>":
            support = np.concatenate([self.guide.support(factor) for factor in factors])
            power = np.where(support < _CLEAR_OF_ZERO, _STRETCH, 1.0)
            data |= {"sd_guess": sd, "sd_power": power}
            inits["sd_stretched"] = 2**power - 1
        else:
            inits["group_sd"] = self.group_sd.inside(sd)
        terms = [
            (span.start + factor.blocks[term].start, span.start + factor.blocks[term].stop, lkj.eta)
            for factor, span in self.spans.items()
            for term, lkj in self.groups[factor].correlations.items()
        ]
        if terms:
            start, stop, eta = map(np.array, zip(*terms, strict=True))
            data |= {"T": len(terms), "term_first": start + 1, "term_last": stop, "lkj_eta": eta}
        for t, (a, b, _) in enumerate(terms, 1):
            inits[f"L_corr_{t}"] = np.linalg.cholesky((covariance / np.outer(sd, sd))[a:b, a:b])

    def _add_sampled(self, factor: Factor, data: dict[str, Any], inits: dict[str, Any]) -> None:
        f, around = self.numbers[factor], self.plan.around(factor)
        information, score = self.guide.pseudo_data(factor, around)
        own, *spans = consecutive([len(each.effects) for each in (factor, *around)])
        data[f"information_{f}"] = information[..., own].reshape(len(information), -1)
        score = score.swapaxes(0, 1).reshape(factor.size, -1)
        data[f"score_{f}"] = np.hstack([score[:, :1], score[:, 1:] @ self.beta_root])
        for outer, span in zip(around, spans, strict=True):
            pair = f"{f}_{self.numbers[outer]}"
            data[f"within_{pair}"] = np.asarray(factor.parents_in(outer)) + 1
            data[f"coupling_{pair}"] = information[..., span].swapaxes(0, 1)
        inits[f"z_{f}"] = np.zeros(information.shape[:2])
