"""Damage for bytes, and for the structure of a model. Each function takes a `random.Random` first."""

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

MARKER = "EVIL"
HOSTILE = f'../../{MARKER}\x1b]0;title\x07\x9b2J\r\n*/"<img src=x>\u202e'

_EDGES = [-(2**63), -(2**31) - 1, -1000, 33, 65, 1000, 2**16, 2**20, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1]
_FLOATS = [0.0, -0.0, -1.0, 0.5, 2.0, 1e-30, 1e9, 3e38, -3e38, np.inf, -np.inf, np.nan]
_WORDS = [b"", b"NOTSET", b"SAME_UPPER", b"none", b"...", b"ij,jk->ii", b"(", b"\xff\xfe", HOSTILE.encode()]
_SCHEMAS = sorted(onnx.defs.get_all_schemas(), key=lambda schema: (schema.domain, schema.name))


def damaged(random, data):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.randrange(min(len(data), random.choice([128, len(data)])) or 1)
        end = at + random.choice([1, 1, 2, 8])
        data[at:end] = random.choice(
            [
                random.randbytes(end - at),
                bytes(x ^ 1 << random.randrange(8) for x in data[at:end]),
                bytes([random.choice(b"\0\1\x7f\x80\xff-9[,")]) * (end - at),
                data[at:end] * random.choice([0, 2, 12]),
            ]
        )
    return bytes(data[: random.randrange(len(data) + 1)] if random.random() < 0.1 else data)


def mutate(random, model):
    """Makes one to three changes, in place."""
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        while not (targets := _parts(model, (change := random.choice(_CHANGES)).part)):
            pass
        change(random, random.choice(targets), model)


def _parts(message, kind):
    """The messages of one kind, at any depth."""
    found = [message] if isinstance(message, kind) else []
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if hasattr(value, "ListFields") else value:
                found += _parts(item, kind)
    return found


_CHANGES = []


def _changes(part, weight=1):
    def register(function):
        function.part = part
        _CHANGES.extend([function] * weight)

    return register


def _integer(random):
    return random.choice(_EDGES) if random.random() < 0.4 else random.randint(-4, 9)


def _edit(random, items, new):
    """Replaces, adds or drops some of a repeated field's items."""
    values = list(items)
    match random.randrange(8) if values else 0:
        case 0:
            values.insert(random.randint(0, len(values)), new())
        case 1:
            del values[random.randrange(len(values))]
        case 2:
            values = values * random.choice([0, 0, 2, 20])
        case 3:
            values = [new()] * len(values)
        case _:
            values[random.randrange(len(values))] = new()
    del items[:]
    items.extend(values)


def _value(random, kind, model):
    if kind.endswith("S"):
        return [_value(random, kind[:-1], model) for _ in range(random.randrange(5))]
    return {
        "INT": lambda: _integer(random),
        "FLOAT": lambda: random.choice(_FLOATS),
        "STRING": lambda: random.choice(_WORDS),
        "TENSOR": lambda: numpy_helper.from_array(np.ones([random.randrange(3)] * random.randrange(3), np.int64)),
        "SPARSE_TENSOR": lambda: onnx.SparseTensorProto(
            dims=[_integer(random)], values=_value(random, "TENSOR", model)
        ),
        "GRAPH": lambda: random.choice(_parts(model, onnx.GraphProto)),
        "TYPE_PROTO": lambda: random.choice([onnx.TypeProto(), *_parts(model, onnx.TypeProto)]),
    }[kind]()


def _attribute(random, name, kind, model):
    return helper.make_attribute(name, _value(random, kind, model), attr_type=getattr(AttributeProto, kind))


def _name(random, model):
    outputs = [name for node in _parts(model, onnx.NodeProto) for name in node.output]
    given = [x.name for x in _parts(model, onnx.ValueInfoProto | onnx.TensorProto)]
    return random.choice(["", "", HOSTILE, *outputs, *given, *given])


@_changes(AttributeProto, weight=8)
def _attribute_value(random, attribute, model):
    kind = AttributeProto.AttributeType.Name(attribute.type)
    if kind in ("INTS", "FLOATS", "STRINGS"):
        _edit(random, getattr(attribute, kind.lower()), lambda: _value(random, kind[:-1], model))
    elif attribute.type:
        attribute.CopyFrom(_attribute(random, attribute.name, kind, model))


@_changes(AttributeProto)
def _attribute_type(random, attribute, model):
    kind = random.choice(AttributeProto.AttributeType.keys())
    if kind == "UNDEFINED" or random.random() < 0.3:
        attribute.type = getattr(AttributeProto, kind)
    else:
        attribute.CopyFrom(_attribute(random, attribute.name, kind, model))


@_changes(onnx.NodeProto, weight=6)
def _attribute_added(random, node, model):
    if onnx.defs.has(node.op_type, node.domain):
        declared = sorted(onnx.defs.get_schema(node.op_type, node.domain).attributes.items())
        for name, formal in random.sample(declared, min(1, len(declared))):
            kept = [x for x in node.attribute if x.name != name] + [_attribute(random, name, formal.type.name, model)]
            del node.attribute[:]
            node.attribute.extend(kept)


@_changes(onnx.NodeProto)
def _attribute_list(random, node, model):
    _edit(random, node.attribute, lambda: AttributeProto(name=HOSTILE, ref_attr_name=random.choice(["", "alpha"])))


@_changes(onnx.NodeProto, weight=4)
def _wiring(random, node, model):
    _edit(random, random.choice([node.input, node.input, node.output]), lambda: _name(random, model))


@_changes(onnx.NodeProto, weight=3)
def _operator(random, node, model):
    schema = random.choice(_SCHEMAS)
    others = [(x.name, x.domain) for x in model.functions] + [(HOSTILE, ""), (node.op_type, HOSTILE)]
    node.op_type, node.domain = random.choice(others) if random.random() < 0.2 else (schema.name, schema.domain)
    if random.random() < 0.8:
        del node.attribute[:], node.input[schema.max_input :], node.output[schema.max_output :]
        node.input.extend(node.input[:1] * (schema.min_input - len(node.input)))
        required = [x for _, x in sorted(schema.attributes.items()) if x.required]
        node.attribute.extend(_attribute(random, x.name, x.type.name, model) for x in required)


@_changes(onnx.TensorProto, weight=12)
def _tensor_contents(random, tensor, model):
    """The tensor stays well formed, so that planning meets it."""
    try:
        array = numpy_helper.to_array(tensor).copy()
    except Exception:  # an earlier change has broken it
        return
    if random.random() < 0.5 and array.size and array.dtype.kind in "iuf":
        value = np.array(random.choice(_FLOATS) if array.dtype.kind == "f" else _integer(random))
        array.reshape(-1)[random.choice([slice(None), random.randrange(array.size)])] = value.astype(array.dtype)
    elif random.random() < 0.6 or array.dtype == object:
        shape = list(array.shape)
        _edit(random, shape, lambda: random.randrange(4))
        array = np.resize(array, shape if len(shape) < 7 else [1] * min(len(shape), 33))
    else:
        code = random.choice(sorted(helper.get_all_tensor_dtypes()))
        array = array.real.astype(np.float64).astype(
            str if code == tensor.STRING else helper.tensor_dtype_to_np_dtype(code)
        )
    if array.dtype.kind in "OU":
        array = np.array(list(map(str, array.reshape(-1)))[:99] or [""], object)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


@_changes(onnx.TensorProto | onnx.SparseTensorProto)
def _stored_shape(random, tensor, model):
    _edit(random, tensor.dims, lambda: _integer(random))


@_changes(onnx.TensorProto)
def _storage(random, tensor, model):
    if random.random() < 0.5:
        tensor.data_type = random.randint(-1, 30)
        return
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value=random.choice(["model.onnx", ".", "", "x" * 5000, HOSTILE]))
    tensor.external_data.add(key=random.choice(["offset", "length"]), value=random.choice(["x", str(_integer(random))]))


@_changes(onnx.TensorShapeProto, weight=10)
def _declared_shape(random, shape, model):
    def dimension():
        if random.random() < 0.1:
            return shape.Dimension(dim_param=random.choice(["n", "n + 99999999999", "+", "²+1", HOSTILE]))
        return shape.Dimension(dim_value=_integer(random) if random.random() < 0.5 else random.randrange(3))

    _edit(random, shape.dim, dimension)


@_changes(onnx.TypeProto, weight=4)
def _declared_type(random, declared, model):
    wrappers = [helper.make_sequence_type_proto, helper.make_optional_type_proto, lambda _: onnx.TypeProto()]
    wrappers.append(lambda inner: helper.make_map_type_proto(random.randrange(9), inner))
    if random.random() < 0.3:
        declared.CopyFrom(random.choice(wrappers)(declared))
    else:
        declared.tensor_type.elem_type = random.randint(0, 29)


@_changes(onnx.OperatorSetIdProto, weight=3)
def _opset(random, entry, model):
    entry.version = random.randint(6, 28) if random.random() < 0.8 else _integer(random)


@_changes(onnx.GraphProto | onnx.FunctionProto, weight=2)
def _members(random, body, model):
    items = random.choice([body.node, body.input, body.output])
    if len(items):
        originals = list(items)
        _edit(random, items, lambda: random.choice(originals))


@_changes(onnx.ModelProto, weight=2)
def _hostile_names(random, model, _):
    """The model stays as valid as it was."""
    for part in _parts(model, onnx.NodeProto | onnx.ValueInfoProto | onnx.TensorProto | onnx.GraphProto):
        part.name += HOSTILE
    for part in _parts(model, onnx.NodeProto | onnx.FunctionProto):
        for names in (part.input, part.output):
            names[:] = [name and name + HOSTILE for name in names]
    model.producer_name = HOSTILE
    model.metadata_props.add(key=HOSTILE, value=HOSTILE)


@_changes(onnx.GraphProto)
def _moved_into_a_function(random, graph, model):
    inputs = list(dict.fromkeys(x.name for x in (*graph.input, *graph.initializer)))
    outputs, name = [x.name for x in graph.output], f"F{len(model.functions)}"
    model.functions.append(helper.make_function("local", name, inputs, outputs, graph.node, model.opset_import))
    del graph.node[:]
    graph.node.append(helper.make_node(name, inputs, outputs, domain="local"))


@_changes(onnx.GraphProto)
def _moved_into_a_branch(random, graph, model):
    branch = helper.make_graph(graph.node, "branch", [], graph.output)
    del graph.node[:]
    graph.initializer.append(numpy_helper.from_array(np.array(True), flag := f"flag{len(graph.initializer)}"))
    graph.node.append(
        helper.make_node("If", [flag], [x.name for x in graph.output], then_branch=branch, else_branch=branch)
    )
