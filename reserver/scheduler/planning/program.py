"""An integer program, solved by HiGHS within a bound on work."""

import dataclasses
import math
from collections.abc import Mapping

# One run gets half of the time that is left, so that a hard program does not starve the next.
_LEAST_SECONDS = 0.5

Terms = Mapping[int, int]  # coefficients by variable


@dataclasses.dataclass
class Work:
    """What is left for all the searches of one plan."""

    options: int = 100_000
    seconds: float = 5.0  # of the solver

    @property
    def is_left(self) -> bool:
        return self.options > 0 and self.seconds > 0


class Program:
    """Its variables are whole numbers from 0 up."""

    def __init__(self, work: Work) -> None:
        self.uppers: list[int] = []
        self.values: list[int] | None = None  # the best solution so far
        self._work = work
        self._rows: list[tuple[Terms, float, float]] = []

    def variable(self, upper: int) -> int:
        self.uppers.append(upper)
        return len(self.uppers) - 1

    def require(self, terms: Terms, least: float = -math.inf, most: float = math.inf) -> None:
        self._rows.append((terms, least, most))

    def minimize(self, costs: Terms, most_nodes: int) -> bool:
        """Give whether the answer is proved. Later calls keep the cost that this one reaches."""
        import highspy  # Most plans need no search.

        if self._work.seconds <= 0:
            return False
        solver = highspy.Highs()
        solver.silent()
        solver.setOptionValue("threads", 1)
        solver.setOptionValue("mip_rel_gap", 0.0)
        solver.setOptionValue("mip_max_nodes", most_nodes)
        solver.setOptionValue("time_limit", max(self._work.seconds / 2, _LEAST_SECONDS))
        model = highspy.HighsLp()
        model.num_col_, model.num_row_ = (size := len(self.uppers)), len(self._rows)
        model.col_cost_ = [costs.get(each, 0) for each in range(size)]
        model.col_lower_, model.col_upper_ = [0] * size, list(self.uppers)
        model.integrality_ = [highspy.HighsVarType.kInteger] * size
        model.row_lower_ = [least for _, least, _ in self._rows]
        model.row_upper_ = [most for _, _, most in self._rows]
        starts = [0]
        for terms, _, _ in self._rows:
            starts.append(starts[-1] + len(terms))
        model.a_matrix_.format_, model.a_matrix_.start_ = highspy.MatrixFormat.kRowwise, starts
        model.a_matrix_.index_ = [each for terms, _, _ in self._rows for each in terms]
        model.a_matrix_.value_ = [each for terms, _, _ in self._rows for each in terms.values()]
        solver.passModel(model)
        if self.values:
            start = highspy.HighsSolution()
            start.col_value = list(self.values)
            solver.setSolution(start)
        solver.run()
        self._work.seconds -= solver.getRunTime()
        if solver.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible:
            self.values = [round(each) for each in solver.getSolution().col_value]
        if self.values:
            self.require(costs, most=self.total(costs))
        statuses = highspy.HighsModelStatus
        return solver.getModelStatus() in (statuses.kOptimal, statuses.kInfeasible)

    def total(self, terms: Terms) -> int:
        assert self.values is not None
        return sum(self.values[each] * times for each, times in terms.items())
