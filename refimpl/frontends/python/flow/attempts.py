"""Tracing is optimistic. When it fails, this says what to try differently the next time."""

from dataclasses import dataclass, field

from refimpl.frontends.numpy.recording import Location, NeedsPeelingError, NeedsValueError, Unknowns
from refimpl.frontends.python.flow.forms import RealArrayError, ResizedError


class GivenUpError(NeedsValueError):
    """A loop or a branch that an earlier trace gave up cannot be unrolled or decided either."""

    def __init__(self, what: str, root_cause: str, unknowns: Unknowns) -> None:
        super().__init__(f"this {what} cannot be compiled ({root_cause})", unknowns)
        #: All that the loops and branches around it need to repeat.
        self.root_cause = root_cause


@dataclass
class Attempt:
    #: The loops that are unrolled and the branches that need their condition, each with the cause.
    in_python: dict[Location, str] = field(default_factory=dict)
    #: The loops whose first step is traced apart, so that their variables' types can settle.
    peeled: set[Location] = field(default_factory=set)
    #: Whether arrays that follow from constants alone are traced, so that they can be written.
    traces_all_arrays: bool = False
    #: Whether a loop that appends is kept however short it is, so that it can append in a branch.
    keeps_short_loops: bool = False
    #: Of the last trace: the innermost region that failed, and an object that it could not watch.
    failed_at: Location = ()
    unwatched: str = ""
    #: The elements that a list may hold if its loop has no count, and whether that was too few.
    room: int = 1 << 20
    has_run_out: bool = False

    #: The errors for which that has been tried, the latest last.
    _causes_of_tracing_all: list[str] = field(default_factory=list)

    def adjust(self, error: Exception) -> bool:
        """Tries what may cure this error at no cost. Gives whether there is any such thing left."""
        if isinstance(error, NeedsPeelingError) and error.location not in self.peeled:
            self.peeled.add(error.location)
            return True
        if isinstance(error, ResizedError) and not self.keeps_short_loops:
            self.keeps_short_loops = True
            return True
        may_be_real = isinstance(error, RealArrayError) or "real array" in str(error)
        causes = self._causes_of_tracing_all
        if may_be_real and not self.traces_all_arrays and str(error) not in causes:
            self.traces_all_arrays = True
            causes.append(str(error))
            return True
        if [str(error)] == causes[-1:]:  # so that was no cure
            self.traces_all_arrays = False
        return False

    def give_up_loop(self, error: Exception) -> bool:
        """Leaves to Python the last loop or branch that a needed value came from, if any."""
        unknowns = error.unknowns if isinstance(error, NeedsValueError) else ()
        loops = {at for at in unknowns if isinstance(at, tuple) and at} - self.in_python.keys()
        return self._give_up(max(loops, default=()), error)

    def give_up_region(self, error: Exception) -> bool:
        """Likewise for the region that the error was in."""
        joined_at = error.location if isinstance(error, NeedsPeelingError) else ()
        return self._give_up(joined_at, error) or self._give_up(self.failed_at, error)

    def cause_at(self, at: Location) -> str:
        """Why it is in Python. A branch often fails only because its loop had to be unrolled."""
        for outer, cause in self.in_python.items():  # in the order in which they were given up
            if outer == at:
                break
            if _encloses(outer, at) and cause != self.in_python[at]:
                return f"{self.in_python[at]}; the code around it is in Python because {cause}"
        return self.in_python[at]

    def _give_up(self, at: Location, error: Exception) -> bool:
        if not at or at in self.in_python:
            return False
        self.in_python[at] = getattr(error, "root_cause", str(error))
        return True


def _encloses(outer: Location, inner: Location) -> bool:
    """A location is a file, and then the line and the column of its start and of its end."""
    return outer[0] == inner[0] and outer[1:3] <= inner[1:3] and inner[3:] <= outer[3:]
