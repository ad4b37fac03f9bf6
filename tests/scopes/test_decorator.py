import asyncio
import inspect
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from shim import Options, to_device_dataloader


def seed_here():
    return getattr(DataLoader(range(4)), "options", Options()).seed


@to_device_dataloader(seed=1)
def documented(first, function=2, *, self=3):
    """Its docstring."""
    return seed_here(), first, function, self


def test_a_function_keeps_its_name_signature_and_pickling():
    assert documented(0, function=4, self=5) == (1, 0, 4, 5)
    assert (documented.__name__, documented.__doc__) == ("documented", "Its docstring.")
    assert str(inspect.signature(documented)) == "(first, function=2, *, self=3)"
    assert pickle.loads(pickle.dumps(documented)) is documented


def test_every_kind_of_method_in_either_order():
    class Trainer:
        args = SimpleNamespace(seed=9)

        @to_device_dataloader
        def bare(self):
            return seed_here()

        @to_device_dataloader()
        def oddly_named(this):
            return seed_here()

        @torch.no_grad()
        @to_device_dataloader
        def under_another(self):
            return seed_here()

        @to_device_dataloader
        @classmethod
        def outer_class(cls):
            return seed_here()

        @classmethod
        @to_device_dataloader
        def inner_class(cls):
            return seed_here()

        @to_device_dataloader(seed=2)
        @staticmethod
        def outer_static(other):
            return seed_here()

        @staticmethod
        @to_device_dataloader
        def inner_static(other):
            return seed_here()

        def undecorated(self):
            return seed_here()

    trainer = Trainer()
    assert trainer.bare() == trainer.oddly_named() == trainer.under_another() == 9
    assert Trainer.outer_class() == trainer.inner_class() == Trainer.bare(trainer) == 9
    assert to_device_dataloader(trainer.undecorated)() == 9
    assert trainer.outer_static(trainer) == 2
    assert trainer.inner_static(SimpleNamespace(args=Trainer.args)) is None


def test_a_generator_is_in_its_scope_only_while_it_runs():
    log = []

    @to_device_dataloader(seed=1)
    def steps():
        try:
            log.append((yield seed_here()))
            with to_device_dataloader(seed=2):
                yield seed_here()
                yield seed_here()
        except KeyError:
            yield seed_here()
        finally:
            log.append(seed_here())

    original, generator = DataLoader.__init__, steps()
    assert inspect.isgeneratorfunction(steps)
    assert next(generator) == 1
    assert DataLoader.__init__ is original
    assert [generator.send("sent"), seed_here(), next(generator)] == [2, None, 2]
    assert generator.throw(KeyError()) == 1
    generator.close()
    assert log == ["sent", 1]


def test_a_generators_return_value_is_kept():
    @to_device_dataloader
    def steps():
        yield
        return "done"

    def outer():
        yield (yield from steps())

    assert list(outer()) == [None, "done"]


def test_interleaved_coroutines_keep_their_own_scopes():
    async def look():
        await asyncio.sleep(0)
        return seed_here()

    async def main():
        one, two = to_device_dataloader(seed=1)(look), to_device_dataloader(seed=2)(look)
        assert inspect.iscoroutinefunction(one)
        return await asyncio.gather(one(), look(), two())

    assert asyncio.run(main()) == [1, None, 2]


def test_a_coroutine_passes_its_scope_to_its_tasks_and_ends_it_when_cancelled():
    @to_device_dataloader(seed=1)
    async def work(seen):
        seen.append(await asyncio.to_thread(seed_here))
        await asyncio.sleep(100)

    async def main():
        seen = []
        task = asyncio.ensure_future(work(seen))
        while not seen:
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        return seen, task.cancelled()

    assert asyncio.run(main()) == ([1], True)


def test_an_async_generator_is_in_its_scope_only_while_it_runs():
    @to_device_dataloader(seed=1)
    async def steps():
        for _ in range(2):
            await asyncio.sleep(0)
            yield seed_here()

    async def main():
        return [(inside, seed_here()) async for inside in steps()]

    assert inspect.isasyncgenfunction(steps)
    assert asyncio.run(main()) == [(1, None), (1, None)]


@pytest.mark.parametrize("target", [DataLoader, property(seed_here)])
def test_decorating_something_else_is_an_error(target):
    with pytest.raises(TypeError, match="decorates functions and methods"):
        to_device_dataloader(target)


class Trainer:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def options(self):
        return DataLoader(range(4)).options

    train = to_device_dataloader(for_training=True)(options)
    evaluate = to_device_dataloader(for_training=False)(options)
    insist = to_device_dataloader(Options(seed=1, prefetch=3), prefetch=4)(options)


def test_a_method_reads_its_instance_at_each_call():
    args = SimpleNamespace(seed=5, dataloader_mode="async", dataloader_drop_last=False)
    trainer = Trainer(args=args, opts=Options(device_iterations=2), eval_opts=Options(seed=6))
    assert trainer.train() == Options(seed=5, mode="async", device_iterations=2, last_batch="drop")
    assert trainer.evaluate() == Options(seed=6, mode="async")
    args.dataloader_drop_last, trainer.opts = True, Options(last_batch="pad")
    assert trainer.evaluate().last_batch == "drop"
    assert trainer.train().last_batch == "pad"


def test_keywords_beat_the_options_argument_which_beats_the_instance():
    trainer = Trainer(eval_opts=Options(seed=2, prefetch=9, mask_key="m"))
    assert trainer.insist() == Options(seed=1, prefetch=4, mask_key="m")


@pytest.mark.parametrize("value", [("a",), {"seed": 1}, None, SimpleNamespace(seed="random")])
def test_unrelated_attributes_are_ignored(value):
    assert Trainer(args=value, opts=value, eval_opts=value).evaluate() == Options()
