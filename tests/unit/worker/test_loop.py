import time

from reserver.rpc.background import in_background
from reserver.worker.runtime.loop import Batch, Loop, Stage


def test_batches_run_by_stage_whatever_the_order_in_which_they_were_made():
    loop, ran = Loop(lambda: 0), []
    for stage in reversed(Stage):
        loop.spawn(Batch(loop, stage, lambda items: ran.extend(items) or items), stage)
    loop.turn()
    assert ran == list(Stage)
    assert max(Stage.WRITE, Stage.READ) < min(Stage.REHEARSE, Stage.SELECT)


def test_a_timeout_in_the_work_reaches_its_caller():
    def work():
        raise TimeoutError

    loop = Loop(time.monotonic)
    loop.start()
    call = in_background(loop.call, work)
    assert isinstance(call.exception(10), TimeoutError)
    loop.stop()
