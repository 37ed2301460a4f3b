from .errors import QkovError as QkovError
from .linalg.lowrank import LowRank as LowRank
from .loading.load import load as load
from .model.model import Model as Model
