from reserver.worker.runtime.loop import Batch, Loop, Stage


def test_batches_run_by_stage_whatever_the_order_in_which_they_were_made():
    loop, ran = Loop(lambda: 0), []
    for stage in reversed(Stage):
        loop.spawn(Batch(loop, stage, lambda items: ran.extend(items) or items), stage)
    loop.turn()
    assert ran == list(Stage)
    assert max(Stage.WRITE, Stage.READ) < min(Stage.REHEARSE, Stage.SELECT)
