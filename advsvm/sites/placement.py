"""Where the sites run: in this process, or each on one Dask worker for the whole solve."""

import io
import itertools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import cvxpy as cp

from advsvm.errors import SolveError, SpecError, needs_extra
from advsvm.sites.proof import Claim
from advsvm.sites.site import Answer, Ask, Question, Site


def here(builders: dict[str, Any], shape: tuple[int, ...]) -> Ask:
    """Build the sites in this process, and return the way to question them."""
    sites = [Site(name, build, shape) for name, build in builders.items()]
    owners: dict[int, str] = {}
    for site in sites:
        for variable in site.program[0].variables():
            if (owner := owners.setdefault(variable.id, site.name)) != site.name:
                raise SpecError(
                    f"{owner} and {site.name} both use the variable {variable}. Sites share only "
                    "theta: make it part of theta, or create it inside each site."
                )
    return lambda questions: [site.answer(q) for site, q in zip(sites, questions)]


class OnWorkers:
    """Questions sites that each stay on one worker. A site whose worker dies moves to another.

    A site given as a future stays with the workers that hold it, and is never moved.
    """

    def __init__(self, builders: dict[str, Any], shape: tuple[int, ...], client: Any) -> None:
        with needs_extra("dask"):
            import distributed
        if not isinstance(client, distributed.Client):
            raise SpecError(f"client must be a dask.distributed.Client or None, not {client!r}.")
        self.client, self.shape, self.dask = client, shape, distributed
        self.recipes = {
            name: build if isinstance(build, distributed.Future) else _pack(name, build)
            for name, build in builders.items()
        }
        self.turn = itertools.count()
        self.homes = {name: self._place(name) for name in builders}

    def __call__(self, questions: Sequence[Question | Claim]) -> list[Answer]:
        asked = dict(zip(self.homes, questions))
        futures = {name: self._submit(name, question) for name, question in asked.items()}
        while True:
            try:
                self.dask.wait(list(futures.values()), timeout=1)
                return self.client.gather(list(futures.values()))
            except TimeoutError:
                alive = self.client.nthreads()
            for name in [name for name, (worker, _) in self.homes.items() if worker not in alive]:
                if not isinstance(self.recipes[name], bytes):
                    raise SolveError(f"The worker that held {name} is gone. Start it again.")
                self.homes[name] = self._place(name)
                futures[name] = self._submit(name, asked[name])

    def _place(self, name: str) -> tuple[str, Any]:
        recipe = self.recipes[name]
        if isinstance(recipe, bytes):
            workers = sorted(self.client.nthreads())
        else:
            self.dask.wait(recipe)
            if recipe.status != "finished":
                raise SpecError(f"The future given as {name} failed: {recipe.exception()!r}")
            workers = sorted(self.client.who_has([recipe])[recipe.key])
        if not workers:
            raise SolveError(f"The cluster has no worker for {name}. Wait for its workers first.")
        worker = workers[next(self.turn) % len(workers)]
        key = f"site-{uuid.uuid4().hex}"
        return worker, self.client.submit(_open, name, recipe, self.shape, key=key, workers=worker)

    def _submit(self, name: str, question: Question | Claim) -> Any:
        worker, site = self.homes[name]
        return self.client.submit(Site.answer, site, question, workers=worker, pure=False)


def _open(name: str, recipe: Any, shape: tuple[int, ...]) -> Site:
    return Site(name, cloudpickle.loads(recipe) if isinstance(recipe, bytes) else recipe, shape)


def _pack(name: str, build: Callable) -> bytes:
    """Pickle a site's function, unless it carries CVXPY objects, which are unsafe elsewhere."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, cp.Expression):
                raise TypeError("it holds a CVXPY object, which must be created inside the site")
            return super().reducer_override(value)

    buffer = io.BytesIO()
    try:
        Pickler(buffer).dump(build)
    except Exception as error:
        raise SpecError(f"{name} cannot be sent to a worker: {error}.") from error
    return buffer.getvalue()
