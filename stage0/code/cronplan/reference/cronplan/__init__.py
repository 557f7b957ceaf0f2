from .errors import CronError, NeverFires, UnknownJob
from .fields import parse_field
from .planner import Planner
from .schedule import Schedule

__all__ = ["CronError", "NeverFires", "Planner", "Schedule", "UnknownJob", "parse_field"]
