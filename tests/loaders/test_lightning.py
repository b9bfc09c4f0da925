import json

import pytest

from tests.support import run_script

MODEL = """
    import contextlib, json, shutil
    import lightning, torch
    from stress.digest import digest
    from steadyloader import SteadyLoader
    from tests.graphs import ring

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
            self.seen = {"fit": [], "validate": [], "predict": []}

        def note(self, stage, batch):
            assert "batch" in batch and batch.num_sampled_edges == [2 * batch.batch_size]
            self.seen[stage].append([batch.input_id.tolist(), digest(batch)])
            return self.layer(batch.x).mean()

        def training_step(self, batch):
            return self.note("fit", batch)

        def validation_step(self, batch):
            self.note("validate", batch)

        def predict_step(self, batch):
            return self.note("predict", batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def loader(workers, shuffle):
        options = {"disjoint": True, "batch_size": 5, "shuffle": shuffle, "seed": 0}
        return SteadyLoader(ring(), [2], num_workers=workers, **options)

    def saving():
        Checkpoint = lightning.pytorch.callbacks.ModelCheckpoint
        every_step = Checkpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
        return [every_step, Checkpoint("saved", "{epoch}", save_top_k=-1)]

    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **options)
"""


@pytest.mark.slow
def test_two_ranks_split_the_seeds_in_fit_validate_and_predict_and_resume(tmp_path):
    source = """
    def run(resume):
        model, ddp = Model(), trainer(devices=2, strategy="ddp", max_epochs=3, callbacks=saving())
        ddp.fit(model, loader(0 if resume else 1, True), ckpt_path=resume)
        return model, ddp

    model, ddp = run(None)
    ddp.validate(model, loader(0, False))
    ddp.predict(model, loader(1, False))
    for name in "step=4", "step=6", "epoch=0":
        model.seen[name] = run(f"saved/{name}.ckpt")[0].seen["fit"]
    json.dump(model.seen, open(f"rank{ddp.global_rank}.json", "w"))
    """
    run_script(tmp_path, MODEL + source, env={"GLOO_SOCKET_IFNAME": "lo"})
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]

    def seeds(stage, start=0):
        return [seed for rank in ranks for ids, _ in rank[stage][start : start + 4] for seed in ids]

    for epoch in seeds("fit"), seeds("fit", 4), seeds("validate"), seeds("predict"):
        assert sorted(epoch) == list(range(40))
    assert seeds("fit") != seeds("fit", 4)
    for rank in ranks:
        assert len(rank["fit"]) == 12
        assert rank["step=4"] == rank["epoch=0"] == rank["fit"][4:]
        assert rank["step=6"] == rank["fit"][6:]


def test_one_process_resumes_mid_epoch_and_between_epochs(tmp_path):
    source = """
    class Scheduled(Model):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 24  # It sets up the loader early.
            return super().configure_optimizers()

    whole = Model()
    trainer(max_epochs=3, callbacks=saving()).fit(whole, loader(2, True), loader(0, False))
    for kind, workers in (Model, 2), (Scheduled, 0):
        for name, done in ("step=11", 11), ("step=8", 8), ("epoch=0", 8):
            resumed = kind()
            loaders = loader(workers, True), loader(0, False)
            trainer(max_epochs=3).fit(resumed, *loaders, ckpt_path=f"saved/{name}.ckpt")
            same_weights = torch.equal(resumed.layer.weight, whole.layer.weight)
            print(name, resumed.seen["fit"] == whole.seen["fit"][done:], same_weights)

    for limit in 5, 1:
        options, whole = {"max_epochs": 3, "limit_train_batches": limit}, Model()
        shutil.rmtree("saved")
        trainer(callbacks=saving(), **options).fit(whole, loader(0, True))
        resumed, expected = Model(), whole.seen["fit"][limit:]
        trainer(**options).fit(resumed, loader(0, True), ckpt_path=f"saved/step={limit}.ckpt")
        print("limit", len(expected) == 2 * limit, resumed.seen["fit"] == expected)

    class Failing(Model):
        def training_step(self, batch):
            assert self.global_step != step, "planted"
            return super().training_step(batch)

    trainer(max_epochs=2).fit(whole := Model(), loader(0, True))
    for step in 3, 7, 8:  # in mid-epoch, at an epoch's last batch, and at its first
        saver = lightning.pytorch.callbacks.OnExceptionCheckpoint(".", f"failed{step}")
        with contextlib.suppress(AssertionError):
            trainer(max_epochs=2, callbacks=saver).fit(Failing(), loader(0, True))
        trainer(max_epochs=2).fit(resumed := Model(), loader(0, True), ckpt_path=saver.ckpt_path)
        print("failed", step, resumed.seen["fit"] == whole.seen["fit"][step:])
    """
    lines = run_script(tmp_path, MODEL + source)[0].splitlines()
    assert lines[-11:] == [
        *2 * [f"{name} True True" for name in ("step=11", "step=8", "epoch=0")],
        *2 * ["limit True True"],
        *(f"failed {step} True" for step in (3, 7, 8)),
    ]
