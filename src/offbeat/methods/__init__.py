"""Each file here is a way to train. `method.py` says what one must offer, and `build` chooses among them."""

from offbeat.inputs import Inputs
from offbeat.methods.distill import Distillation
from offbeat.methods.mel import MetaExperience
from offbeat.methods.method import Method, State
from offbeat.methods.policy_gradient import PolicyGradient
from offbeat.methods.recorded import Recorded
from offbeat.methods.sft import Supervised


def build(inputs: Inputs) -> Method:
    """Make the method that the config asks for. It refuses what it cannot learn from, and loads no weights."""
    config = inputs.config
    if config.algorithm.is_supervised:
        return Supervised(inputs)
    kind = Recorded if inputs.recorded else MetaExperience if config.mel else PolicyGradient
    return (type("Taught", (Distillation, kind), {}) if config.teacher else kind)(inputs)
