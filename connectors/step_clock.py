"""Works out how long a device took for each step, from when the engine scheduled it and got its output. Pure.

With async scheduling a step is scheduled while the one before still runs, and with pipeline parallelism several run at
once, one in each stage. We assume that all stages take equally long, and track when each becomes free:

    stage 0   | step 1 |   step 2   | step 3 |
    stage 1            | step 1 |   |   step 2   | step 3 |
                                ^ output 1       ^ output 2
"""


class StepClock:
    def __init__(self, stages: int) -> None:
        self._free_at = [0.0] * stages

    def stage_seconds(self, scheduled_at: float, output_at: float, at_most: float = float("inf")) -> float:
        """Returns a step's time in one stage. Call it for every step that has work, in their order.

        `at_most` is for a step that may have ended well before the engine looked at its output.
        """
        stages = len(self._free_at)
        ready_at = [max(scheduled_at, self._free_at[0]), *self._free_at[1:]]
        # If the step had started a stage as soon as that stage was ready, and never waited again, the time from then
        # to the output would be split equally among the remaining stages. Any wait inflates this estimate, so the
        # smallest one is right.
        seconds = min(at_most, *((output_at - ready) / (stages - stage) for stage, ready in enumerate(ready_at)))
        reached_at = scheduled_at
        for stage, free_at in enumerate(self._free_at):
            reached_at = self._free_at[stage] = max(reached_at, free_at) + seconds
        return seconds
