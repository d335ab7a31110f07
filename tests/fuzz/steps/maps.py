"""Steps that work on each element."""

import numpy as np

from tests.fuzz.steps.common import ANY, broadcastable, code, partner, step


@step("map", 3)
def unary(b):
    costly = b.random.choice(["Sin", "Cos", "Softplus", "Elu"])
    b.add(
        b.random.choice(["Relu", "Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Exp", "Erf", "LeakyRelu", costly]), b.pick()
    )


@step("map", 5)
def binary(b):
    x = b.pick("fi")
    operands = [x, partner(b, x)]
    b.random.shuffle(operands)
    b.add(b.random.choice(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]), *operands)


@step("map")
def divide(b):
    x = b.pick("fi")
    if b.dtype(x).kind == "f":
        b.add("Div", x, b.add("Sqrt", b.add("Add", b.add("Abs", partner(b, x)), b.constant(1, b.dtype(x)))))
    else:
        op_type, attributes = b.random.choice([("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
        b.add(op_type, x, b.constant(b.random.choice([2, 3, 4, 7, -2, -3]), b.dtype(x)), **attributes)


@step("map")
def clip(b):
    x = b.pick("fi")
    b.add("Clip", x, b.constant(b.random.randint(-2, 0), b.dtype(x)), b.constant(b.random.randint(1, 3), b.dtype(x)))


@step("map", 2)
def select(b):
    x = b.pick("fi")
    if b.chance(0.5):
        known = b.pick("fi", where=lambda name: name in b.exact or b.dtype(name).kind == "i")
        comparison = b.random.choice(["Less", "GreaterOrEqual", "Equal"])
        condition = b.add(comparison, known, b.constant(b.random.randint(-1, 2), b.dtype(known)))
    else:
        condition = b.fresh(broadcastable(b, b.shape(x)), np.bool_)
    b.add("Where", condition, x, partner(b, x))


@step("map", 2)
def cast(b):
    x = b.pick(ANY)
    if b.dtype(x).kind == "f" and x not in b.exact:
        b.add("Cast", b.add("Cast", x, to=code(np.float64), is_pooled=False), to=code(b.float))
    else:
        b.add("Cast", x, to=code(b.random.choice([b.float, b.float, np.int32, np.int64, np.bool_])))


@step("map")
def positions(b):
    x = b.pick("f", range(1, 6))
    length = b.add("Squeeze", b.sizes(b.shape(x)[-1:]), is_pooled=False)
    ramp = b.add("Range", b.constant(0), length, b.constant(1))
    shifted = b.add("Sub", ramp, b.constant(b.random.randint(0, 5)))
    folded = b.add(b.random.choice(["Div", "Mod"]), shifted, b.constant(b.random.choice([2, 3, -2])))
    b.add("Add", x, b.add("Cast", folded, to=code(b.float)))


@step("map")
def batch_norm(b):
    x = b.pick("f", range(2, 6))
    channels = b.shape(x)[1:2]
    b.add("BatchNormalization", x, *(b.fresh(channels) for _ in range(3)), b.fresh(channels, between=(1, 2)))


@step("map", 2)
def activation(b):
    x = b.pick()
    if b.chance(0.3):
        b.add("Mul", x, b.add("Sigmoid", x))
    elif b.chance(0.3):
        b.add("PRelu", x, b.fresh(broadcastable(b, b.shape(x))))
    else:
        b.add(b.random.choice(["Gelu", "HardSwish", "HardSigmoid", "Softplus", "Elu"]), x)


@step("map")
def change_float_type(b):
    x = b.pick()
    b.float = np.float16 if b.dtype(x) == np.float32 else np.float32
    b.add("Cast", x, to=code(b.float))
