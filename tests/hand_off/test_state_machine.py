"""Loans, moves, deletions, donations and collections in any order, against a model of values."""

import gc

import hypothesis
import hypothesis.strategies as st
import numpy as np
from hypothesis import stateful

import xla_bridge as xb
from tests.tensors import FRAMEWORKS, assert_holds, eventually, increment, is_retired, make, ramp

INDEX = st.integers(0, 99)
FRAMEWORK = st.runner().flatmap(lambda machine: st.sampled_from(machine.frameworks))


class Held:
    """A tensor, the values that it must have, and whether its holder may write to it."""

    def __init__(self, framework, tensor, expected, writable):
        self.framework, self.tensor, self.expected = framework, tensor, expected
        self.writable = writable and framework != "jax"


class Ownership(stateful.RuleBasedStateMachine):
    frameworks = FRAMEWORKS

    def __init__(self):
        super().__init__()
        self.held = []
        self.loans = xb.stats().live_loans

    def make(self, framework, values):
        return make(framework, values)

    def write(self, held):
        held.tensor += 1
        held.expected = held.expected + 1

    def donate(self, held):
        held.tensor, held.expected = increment(held.tensor), held.expected + 1

    def check(self, held):
        assert_holds(held.tensor, held.expected)

    def take(self, index):
        return self.held.pop(index % len(self.held))

    @stateful.initialize(framework=FRAMEWORK)
    def start(self, framework):
        self.create(framework, 0)

    @stateful.rule(framework=FRAMEWORK, start=st.integers(0, 9))
    def create(self, framework, start):
        self.held.append(
            Held(framework, self.make(framework, ramp(256) + start), ramp(256) + start, True)
        )

    @stateful.precondition(lambda self: self.held)
    @stateful.rule(index=INDEX, target_=FRAMEWORK, copy=st.sampled_from([None, True]))
    def lend(self, index, target_, copy):
        source = self.held[index % len(self.held)]
        result = xb.convert(source.tensor, target_, copy=copy)
        source.writable &= bool(copy)
        if result is not source.tensor:
            self.held.append(Held(target_, result, source.expected, bool(copy)))

    @stateful.precondition(lambda self: self.held)
    @stateful.rule(index=INDEX, target_=FRAMEWORK, copy=st.sampled_from([None, False, True]))
    def move(self, index, target_, copy):
        source = self.take(index)
        try:
            result = xb.convert(source.tensor, target_, copy=copy, donate=True)
        except xb.CopyRequiredError as error:
            assert copy is False
            source.tensor = getattr(error, "salvaged", source.tensor)
            self.held.append(source)
        else:
            assert is_retired(source.tensor)
            self.held.append(Held(target_, result, source.expected, True))

    @stateful.rule()
    def write_wherever_allowed(self):
        for held in self.held:
            if held.writable:
                self.write(held)

    @stateful.precondition(lambda self: self.held)
    @stateful.rule(index=INDEX)
    def delete(self, index):
        held = self.take(index)
        if held.framework == "jax":
            held.tensor.delete()
        elif held.framework == "torch":
            held.tensor.set_()

    @stateful.rule()
    def donate_to_jit(self):
        for held in self.held:
            if held.framework == "jax":
                self.donate(held)

    @stateful.rule()
    def collect(self):
        gc.collect(0)
        np.full(256, -1, np.float32)  # Reuses whatever was freed.

    @stateful.invariant()
    def every_tensor_has_its_values(self):
        for held in self.held:
            self.check(held)

    def teardown(self):
        self.held.clear()
        assert eventually(lambda: xb.stats().live_loans <= self.loans)


def test_ownership_in_any_order():
    settings = hypothesis.settings(max_examples=100, stateful_step_count=30)
    stateful.run_state_machine_as_test(Ownership, settings=settings)
