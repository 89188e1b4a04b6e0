"""All that a step of the search may look at."""

from dataclasses import dataclass

from onnxsmith.search.accuracy import AccuracyChecks
from onnxsmith.search.builds import Builds
from onnxsmith.search.history import History
from onnxsmith.search.job import Job
from onnxsmith.search.regions import Regions
from onnxsmith.search.space import SearchSpace


@dataclass(frozen=True)
class SearchState:
    job: Job
    space: SearchSpace
    history: History
    checks: AccuracyChecks
    builds: Builds
    regions: Regions
