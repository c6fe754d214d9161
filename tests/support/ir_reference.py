"""An interpreter of `kernels.ir` in plain torch and float64: the reference for the runners of both backends."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional as F

from hf_lowbit.kernels import ir, ops

FUNCTIONS = {
    **{name: getattr(torch, name) for name in ir.FUNCTIONS if hasattr(torch, name)},
    "copy": torch.clone,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus": F.softplus,
    "round_to_bf16": lambda x: x.float().bfloat16(),
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
}


@dataclass(kw_only=True)
class KvCache:
    """The tensor behind a `KvCacheDescriptor`."""

    states: torch.Tensor  # [keys or values, sequences, heads, capacity, head size]
    start: int = 0
    stop: int = 0
    dropped: int = 0


@dataclass(kw_only=True)
class Arguments:
    """An `ir.Call` with tensors in place of addresses."""

    inputs: list
    caches: list = field(default_factory=list)
    states: list = field(default_factory=list)
    key_masks: list = field(default_factory=list)
    score_terms: list = field(default_factory=list)
    last_only: bool = False

    def create_call(self):
        descriptors = [
            ir.KvCacheDescriptor(
                keys=cache.states[0].data_ptr(),
                values=cache.states[1].data_ptr(),
                capacity=cache.states.shape[3],
                start=cache.start,
                stop=cache.stop,
                dropped=cache.dropped,
            )
            for cache in self.caches
        ]
        sizes = {"sequence_count": max(map(len, self.inputs)), "token_count": self.inputs[0].shape[1]}
        return ir.Call(**vars(self) | sizes | {"caches": descriptors})


def _normalize(x, size, parameters):
    runs = x.unflatten(-1, (-1, size))
    if parameters.is_centered:
        runs = runs - runs.mean(-1, keepdim=True)
    runs = runs / (runs.square().mean(-1, keepdim=True) + parameters.epsilon).sqrt()
    if parameters.weight is not None:
        runs = runs * (parameters.weight.double() + parameters.offset)
    return (runs if parameters.bias is None else runs + parameters.bias).flatten(-2)


def _split_heads(x, head_count):
    return x.unflatten(-1, (head_count, -1))


class _Interpreter:
    """Each value is [sequences, tokens, width]."""

    def __init__(self, graph, arguments):
        self.arguments = arguments
        self.shape = arguments.create_call()[:2]
        self.device = graph.device
        self.values = dict(zip(graph.inputs, arguments.inputs, strict=True))
        self.scratch_caches = {}

    def read(self, operand):
        value = operand.value
        data = self.values[value] if value.constant is None else value.constant
        data = torch.as_tensor(data, dtype=torch.float64, device=self.device).expand(*self.shape, value.width)
        return data[..., operand.index.array.tolist()]

    def evaluate(self, node):
        operands = list(map(self.read, node.list_operands()))
        x = operands[0]
        match node:
            case ir.Elementwise():
                return [FUNCTIONS[node.function](*operands)]
            case ir.Concatenate():
                positions = torch.tensor([position for each in node.positions for position in each.array.tolist()])
                return [torch.cat(operands, -1)[..., positions.argsort()]]
            case ir.Reduce():
                return [
                    {"sum": torch.sum, "max": torch.amax}[node.function](x.unflatten(-1, (-1, node.group_size)), -1)
                ]
            case ir.Norm():
                return [_normalize(x, node.group_size, node.parameters)]
            case ir.TopK():
                return [each.flatten(-2) for each in x.unflatten(-1, (-1, node.group_size)).topk(node.k)]
            case ir.Gather():
                return [x.gather(-1, operands[1].long())]
            case ir.Scatter():
                return [x.scatter(-1, operands[1].long(), operands[2])]
            case ir.DenseLookup():
                return [F.embedding(x.long(), node.table).flatten(-2)]
            case ir.Lookup():
                return [F.embedding(x.long(), ops.dequantize(node.table, torch.float64)).flatten(-2)]
            case ir.DenseMatmul():
                return [x @ node.weight.double().T]
            case ir.Matmul():
                return self.multiply(node, x)
            case ir.CacheAppend():
                self.append(node.slot, operands)
                return [torch.zeros(1)]
            case ir.Attention():
                return [self.attend(node, x)]
            case ir.CausalConvolution():
                return [self.convolve(node, x)]
            case ir.DeltaRule():
                return [self.apply_delta_rule(node, *operands)]
            case ir.SelectiveScan():
                return [self.scan(node, *operands)]
        raise NotImplementedError(type(node))

    def multiply(self, node, x):
        x = x if node.norm is None else _normalize(x, x.shape[-1], node.norm)
        products = []
        for weight, bias, rows in node.projections:
            matrices = ops.dequantize(weight, torch.float64)
            if node.expert_indices is not None:
                matrices = matrices[self.read(node.expert_indices).long()]
            y = (matrices @ x.unflatten(-1, (-1, weight.layout.columns, 1)))[..., 0]
            products.append((y if bias is None else y + bias)[..., rows.start : rows.stop].flatten(-2))
        if node.gate is not None:
            return [FUNCTIONS[node.gate](products[0]) * products[1]]
        return products if node.residual is None else [products[0] + self.read(node.residual)]

    def get_cache(self, slot):
        return self.scratch_caches[slot] if slot.cache_index is None else self.arguments.caches[slot.cache_index]

    def append(self, slot, operands):
        states = torch.stack([_split_heads(each, slot.head_count).transpose(1, 2) for each in operands])
        if slot.cache_index is None:
            self.scratch_caches[slot] = KvCache(states=states.to(slot.dtype))
        else:
            cache = self.get_cache(slot)
            cache.states[:, :, :, cache.stop : cache.stop + self.shape[1]] = states

    def attend(self, node, queries):
        cache = self.get_cache(node.slot)
        queries = queries.unflatten(-1, (-1, node.slot.head_dim)).transpose(1, 2)
        stop = cache.stop + (0 if node.append is None else self.shape[1])
        states = cache.states[:, :, :, cache.start : stop].double()
        keys, values = states.repeat_interleave(queries.shape[1] // node.slot.head_count, 2)
        scores = queries @ keys.mT * node.scaling
        if node.softcap:
            scores = (scores / node.softcap).tanh() * node.softcap
        distance = (cache.stop + torch.arange(self.shape[1])[:, None] - torch.arange(cache.start, stop)).to(self.device)
        is_visible = ((distance >= 0) | (not node.is_causal)) & (distance.abs() < (node.window or torch.inf))
        if node.key_mask is not None and (mask := self.arguments.key_masks[node.key_mask]) is not None:
            is_visible = is_visible & (mask[:, None, None, cache.dropped + cache.start :] != 0)
        for term in (self.arguments.score_terms[index] for index in node.score_terms):
            if term.dtype == torch.bool:
                is_visible = is_visible & term
            else:
                scores = scores + term
        scores = scores.masked_fill(~is_visible, -torch.inf)
        if node.sinks is not None:
            scores = torch.cat([scores, node.sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
        return (scores.softmax(-1)[..., : keys.shape[2]] @ values).transpose(1, 2).flatten(2)

    def get_state(self, node, *shape):
        if node.state_index is None:
            return torch.zeros(self.shape[0], *shape, device=self.device)
        return self.arguments.states[node.state_index]

    def convolve(self, node, x):
        channel_count, _, size = node.weight.shape
        state = self.get_state(node, channel_count, size)
        history = torch.cat([state, x.mT], -1)
        state.copy_(history[..., -size:])
        bias = None if node.bias is None else node.bias.double()
        y = F.conv1d(history[..., 1:], node.weight.double(), bias, groups=channel_count).mT
        return F.silu(y) if node.applies_silu else y

    def apply_delta_rule(self, node, queries, keys, values, log_decay, beta):
        head_count = beta.shape[-1]
        pair = _split_heads(torch.stack([queries, keys]), node.key_head_count)
        if node.normalizes_keys:
            pair = pair / (pair.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        queries, keys = pair.repeat_interleave(head_count // node.key_head_count, -2)[..., None, :]
        values = _split_heads(values, head_count)[..., None, :]
        stored = self.get_state(node, head_count, keys.shape[-1], values.shape[-1])
        state = stored.double()
        outputs = []
        for token in range(self.shape[1]):
            state = state * log_decay[:, token, :, None, None].exp()
            error = values[:, token] - keys[:, token] @ state
            state = state + keys[:, token].mT @ (beta[:, token, :, None, None] * error)
            outputs.append((queries[:, token] @ state).flatten(1) / keys.shape[-1] ** 0.5)
        stored.copy_(state)
        return torch.stack(outputs, 1)

    def scan(self, node, x, log_decay, keys, queries):
        head_count = log_decay.shape[-1]
        pair = _split_heads(torch.stack([queries, keys]), node.group_count)
        queries, keys = pair.repeat_interleave(head_count // node.group_count, -2)[..., None]
        x = _split_heads(x, head_count)[..., None]
        stored = self.get_state(node, head_count, x.shape[-2], keys.shape[-2])
        state = stored.double()
        outputs = []
        for token in range(self.shape[1]):
            state = state * log_decay[:, token, :, None, None].exp() + x[:, token] @ keys[:, token].mT
            outputs.append((state @ queries[:, token]).flatten(1))
        stored.copy_(state)
        return torch.stack(outputs, 1)


def interpret_graph(graph, arguments):
    """Return the outputs in float64, and update the caches and the states of `arguments`."""
    interpreter = _Interpreter(graph, arguments)
    for node in graph.nodes:
        interpreter.values.update(zip(node.outputs, interpreter.evaluate(node), strict=True))
    tokens = slice(-1 if arguments.last_only else 0, None)
    return [interpreter.values[value][:, tokens].double() for value in graph.outputs]
