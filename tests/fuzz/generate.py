"""Seeded random programs, as Python source that defines `inputs(n)`, `program` and how to call it."""

import math
import random
from dataclasses import dataclass

import torch

from tests.fuzz.conditions import Conditions
from tests.fuzz.layers import FLOATS, Layers, Unsuitable, require
from tests.fuzz.reference import EveryProduct

_HEADER = """\
import torch
import torch.nn.functional as F

from tests.fuzz.tensors import tensor

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3 = torch.float8_e4m3fn
DEVICE, SIDE = ("cuda", torch.cuda.Stream()) if torch.cuda.is_available() else ("cpu", None)


def arange(*limits, dtype=None):
    return torch.arange(*limits, dtype=dtype, device=DEVICE)


"""
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool)
_SIZES = (1, 2, 3, 5, 8, 8, 9, 12, 16, 16, 17, 24, 31, 32, 33, 40)
_VARYING = (7, 10, 14, 20, 48)
"""No other size is one of these, so a dynamic program can find the dimensions that it may change."""
_REALISTIC_SIZES = (1, 3, 8, 16, 32, 64, 64, 128, 180, 256, 512, 768, 1000, 1024, 2048, 4096, 4096, 16384)
_GROWTH = 32
"""At realistic sizes, a head's width and an attention's keys are this many times as large."""
_MOST_ELEMENTS, _MOST_REALISTIC_ELEMENTS = 12_000, 2**28
_LARGEST_VALUE = 2_000
_UNARY = (
    *("{}.relu()", "{}.tanh()", "{}.sigmoid()", "F.silu({})", "F.gelu({})", "{}.abs()", "-{}", "{}.sin()"),
    *("{} * 0.5", "{} + 1", "{}.square()", "{}.clamp(-1, 2)", "({}.abs() + 1).rsqrt()", "F.softplus({})"),
)
_BINARY = ("{} + {}", "{} - {}", "{} * {}", "{} / ({}.abs() + 1)", "torch.add({}, {}, alpha=2)")


@dataclass
class _Value:
    name: str
    example: torch.Tensor
    exact: bool
    """No rounding has touched it, so comparing it gives one answer in every precision."""
    used: bool = False

    def __format__(self, spec):
        return self.name

    @property
    def shape(self):
        return tuple(self.example.shape)

    @property
    def dtype(self):
        return self.example.dtype


def generate(seed, realistic=False):
    """A `realistic` one has the sizes of real models, and is only for `explain`."""
    with torch.random.fork_rng(devices=[]), EveryProduct(), torch.device("meta" if realistic else "cpu"):
        torch.manual_seed(seed)
        return _Writer(random.Random(seed), realistic).source()


def _spell(dtype):
    return FLOATS.get(dtype, str(dtype))


class _Writer(Layers, Conditions):
    """Runs each line as it is written, and drops the steps that torch refuses."""

    def __init__(self, rng, realistic):
        self.rng, self.pick, self.growth = rng, rng.choice, _GROWTH if realistic else 1
        self._sizes = _REALISTIC_SIZES if realistic else _SIZES
        self._most_elements = _MOST_REALISTIC_ELEMENTS if realistic else _MOST_ELEMENTS
        self.dynamic, self.gradients = self.chance(0.25), self.chance(0.25)
        self.n = self.pick(_VARYING) * self.growth
        self.sizes = [self.n, self.n + self.pick((1, 2, 8, 24))] if self.dynamic else [self.n]
        self.overlap = None
        self.claims, self.options, self.ties_may_flip = ("all", "all", "faster"), {}, False
        self.frozen, self.written_later = [], []
        self.scope = {"n": self.n}
        exec(_HEADER, self.scope)
        self.scope["DEVICE"] = torch.get_default_device()
        self.inputs, self.lines, self.values = [], [], []

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self):
        return self.n if self.chance(0.25) else 0 if self.chance(0.005) else self.pick(self._sizes)

    def dim(self, x):
        require(x.shape)
        return self.rng.randrange(len(x.shape))

    def input(self, shape, dtype, plain=False, frozen=False, **settings):
        """A `frozen` one gets no gradient."""
        if not plain and len(shape) > 1 and self.chance(0.35):
            settings["order"] = self.rng.sample(range(len(shape)), len(shape))
        for name, choices in (("pad", (1, 3, 8)), ("step", (2, 3)), ("offset", (1, 3, 8))):
            if not plain and shape and self.chance(0.1):
                settings[name] = self.pick(choices)
        extents = ", ".join("n" if extent == self.n else str(extent) for extent in shape)
        named = "".join(f", {key}={value}" for key, value in settings.items())
        value = self._argument(f"tensor([{extents}], {_spell(dtype)}{named})")
        self.frozen += [value.name] * frozen
        return value

    def number(self, value, dtype):
        """In a tensor, or as a Python integer, which a dynamic program takes as a size."""
        return self._argument(self.pick((*[f"torch.tensor({value}, dtype={dtype})"] * 3, str(value))))

    def _argument(self, text):
        name = f"x{len(self.inputs)}"
        self.scope[name] = eval(text, self.scope)
        self.inputs.append(text)
        return _Value(name, self.scope[name], exact=True)

    def weight(self, x, *shape):
        """Scaled by a power of two, so that a product with `x` stays near its size."""
        return self.input(shape, x.dtype, scale=2.0 ** -round(math.log2(max(x.shape[-1], 1)) / 2))

    def let(self, text, exact=False, large=False):
        name, result = f"v{len(self.lines)}", eval(text, self.scope)
        require((large or result.numel() <= self._most_elements) and result.ndim <= 5)
        require(result.is_meta or bool((result.double().abs() <= _LARGEST_VALUE).all()))
        self.scope[name] = result
        self.lines.append(f"{name} = {text}")
        self.values.append(_Value(name, result, exact))
        return self.values[-1]

    def partner(self, x):
        """Something that broadcasts against `x`: an earlier value, or a new input."""
        earlier = [each for each in self.values if each is not x and _broadcasts(each.shape, x.shape)]
        if earlier and self.chance(0.6):
            found = self.pick(earlier)
            found.used = True
            return found
        shape = [1 if self.chance(0.25) else extent for extent in x.shape[self.pick((0, 0, 1, -1)) :]]
        return self.input(shape, x.dtype if self.chance(0.8) else self.pick([*FLOATS, *_INTEGERS]))

    def matmul(self, x):
        require(len(x.shape) >= 2)
        k, n = x.shape[-1], self.size()
        if x.dtype == torch.int8:
            self.let(f"torch._int_mm({x}, {self.input((k, n), x.dtype)})", x.exact)
            return
        require(x.dtype in FLOATS)
        match self.pick(("plain", "linear", "batched", "scaled", "itself", "left")):
            case "plain":
                self.let(f"{x} @ {self.weight(x, k, n)}")
            case "linear":
                self.let(f"F.linear({x}, {self.weight(x, n, k)}, {self.input((n,), x.dtype)})")
            case "batched":
                self.let(f"{x} @ {self.weight(x, *(x.shape[:-2] or (2,)), k, n)}")
            case "scaled":
                addend = self.input(self.pick(((n,), (x.shape[-2], 1), (*x.shape[:-1], n), ())), x.dtype)
                op, w = "addmm" if len(x.shape) == 2 else "baddbmm", self.weight(x, *x.shape[:-2], k, n)
                factors = f"beta={self.pick((0, 1, -0.5))}, alpha={self.pick((1, 2, 0.25))}"
                self.let(f"torch.{op}({addend}, {x}, {w}, {factors})")
            case "itself":
                self.let(f"{x} @ {x}.mT * 0.125")
            case "left":
                self.let(f"{self.weight(x, n, x.shape[-2])} @ {x}")

    def siblings(self, x):
        require(len(x.shape) >= 2 and x.dtype in FLOATS)
        k, n = x.shape[-1], self.pick(self._sizes)
        match self.pick(("apart", "gated", "halves", "interleaved", "rotated")):
            case "apart":
                for _ in range(self.pick((2, 3))):
                    self.let(f"{x} @ {self.weight(x, k, self.size())}")
            case "gated":
                self.let(f"F.silu({x} @ {self.weight(x, k, n)}) * ({x} @ {self.weight(x, k, n)})")
            case form:
                y = self.let(f"{x} @ {self.weight(x, k, 2 * n)}")
                y.used = True
                forms = {
                    "halves": f"F.gelu({y}[..., :{n}]) * {y}[..., {n}:]",
                    "interleaved": f"torch.stack([-{y}[..., 1::2], {y}[..., ::2]], -1).flatten(-2) + {y}",
                    "rotated": f"torch.cat([-{y}[..., {n}:], {y}[..., :{n}]], -1) * 0.5 + {y}",
                }
                self.let(forms[form])

    def reduction(self, x):
        dim, keep = self.dim(x), self.chance(0.5)
        dims = self.rng.sample(range(len(x.shape)), self.rng.randint(1, len(x.shape)))
        several = f"({dims if self.chance(0.4) else dim}, keepdim={keep})"
        one = f"({dim}, keepdim={keep})"
        forms = [f"sum{several}", f"amax{several}", f"amin{several}", "sum()", "max()"]
        if x.dtype in FLOATS:
            forms += [f"{op}{several}" for op in ("mean", "var", "logsumexp", "square().sum")]
            forms += [f"tanh().prod{one}", f"sum({dim}, dtype=F32)", f"norm(dim={dim})"]
        if x.exact:
            forms += [f"argmax{one}", f"argmin{one}", f"max{one}[0]", f"min{one}[1]", "argmax()"]
            forms += [f"gt(1).any{several}", f"gt(-2).all{several}"]
        self.let(f"{x}.{self.pick(forms)}", x.exact and x.dtype not in FLOATS)

    def norm(self, x):
        require(x.dtype in FLOATS)
        dim, last = self.dim(x), x.shape[-1:]
        require(x.shape[dim] > 2 and last[0] > 2)
        match self.pick(("softmax", "log_softmax", "layer", "rms", "centred", "masked", "blind", "loss")):
            case "blind":
                self.blind_rows(x)
            case "layer":
                w, b = self.input(last, x.dtype), self.input(last, x.dtype)
                self.let(f"F.layer_norm({x}, {x}.shape[-1:], {w}, {b}, eps=0.01)")
            case "rms":
                scale = f"({x}.to(F32).pow(2).mean(-1, keepdim=True) + 0.01).rsqrt()"
                self.let(f"({x} * {scale}).to({x}.dtype) * {self.input(last, x.dtype)}")
            case "centred":
                self.let(f"{x} - {x}.{self.pick(('mean', 'amax'))}({dim}, keepdim=True)")
            case "masked":
                self.let(f"{x}.masked_fill({self.input(last, torch.int8)} > 3, -torch.inf).softmax(-1)")
            case "loss":
                require(len(x.shape) == 2)
                labels = self.input(x.shape[:1], torch.int64, below=min(last[0], _VARYING[0]))
                self.let(f"F.cross_entropy({x}, {labels}, reduction={self.pick(('mean', 'none'))!r})")
            case op:
                self.let(f"({x} * {self.pick((1, 0.5, -2))}).{op}({dim})")

    def blind_rows(self, x):
        """Some rows are masked from end to end."""
        hidden = (
            f"{self.input((*x.shape[:-1], 1), torch.bool)} | ({self.input(x.shape[-1:], torch.int8)} > 2)"
        )
        masked = f"{x}.masked_fill({hidden}, -torch.inf)"
        shift = self.pick((".clamp(min=-1e4)", ".nan_to_num(neginf=0.0)", ".clamp(-2, 2)"))
        forms = (
            f"({masked} - {masked}.amax(-1, keepdim=True){shift}).exp().sum(-1)",
            f"{masked}.softmax(-1).nan_to_num(0.0)",
            f"{masked}.logsumexp(-1).clamp(min=-50)",
            f"{masked}.softmax(-1).isnan().sum(-1)",
        )
        self.let(self.pick(forms))

    def size_as_scalar(self, x):
        """A number that is zero for one of the sizes that the program is called with."""
        require(x.dtype in FLOATS and self.n in x.shape)
        scalar = f"({x}.shape[{x.shape.index(self.n)}] - {self.pick(self.sizes)})"
        if len(x.shape) == 2 and self.chance(0.5):
            w, addend = self.weight(x, x.shape[-1], 8), self.input((8,), x.dtype)
            poisoned = f"{addend} / ({addend} * 0 + {scalar} ** 2)"
            self.let(f"torch.addmm({poisoned}, {x}, {w}, beta={scalar}).nan_to_num(77.0)")
        else:
            forms = ("{0} * {1}", "{0} + {1}", "{0}.clamp(max={1})", "torch.add({0}, {0}.flip(0), alpha={1})")
            self.let(self.pick(forms).format(x, scalar))

    def picked_rows(self, x):
        """A size that depends on data, and is often zero."""
        require(not self.gradients and x.dtype in FLOATS and len(x.shape) == 2)
        rows = f"{x}[{self.input(x.shape[:1], torch.int8)} > {self.pick((0, 3, 4, 4))}]"
        forms = (
            "{0}.t().reshape(-1).abs().sum()",
            "{0}.sum(0)",
            "{0}.t() @ {0} * 0.125",
            "{0}.softmax(-1).sum()",
        )
        self.let(self.pick(forms).format(rows))

    def write_rows(self, x):
        """A product's rows go into a cache. In the last call its operand is a view of that cache."""
        require(not (self.gradients or self.overlap) and x.dtype in FLOATS and len(x.shape) == 2)
        rows, width = self.pick((1, 2, 4, 17)), self.pick((16, 40, 96))
        cache, operand = (self.input((count, width), x.dtype, plain=True) for count in (rows + 4, rows))
        positions = f"arange({rows}) + {self.pick((0, 1, 3))}"
        product = f"({operand} @ {self.weight(operand, width, width)}).tanh()"
        self.let(f"{cache}.index_copy_(0, {positions}, {product}).sum()")
        self.overlap = int(operand.name[1:]), int(cache.name[1:])

    def pointwise(self, x):
        if self.chance(0.45):
            require(x.dtype in FLOATS)
            self.let(self.pick(_UNARY).format(x))
        elif self.chance(0.2):
            self.let(f"torch.where({self.input(x.shape[-1:], torch.bool)}, {x}, {self.partner(x)})")
        elif x.dtype not in FLOATS and x.exact:
            forms = ("{} // 3", "{} % 3", "{} * 37", "{} ^ 5", "{} * 3 >> 1", "{} - 1", "{} > 0", "~{}")
            self.let(self.pick(forms).format(x), exact=True)
        else:
            self.let(self.pick(_BINARY).format(x, self.partner(x)))

    def view(self, x):
        a, b = self.dim(x), self.dim(x)
        before, extent = ":, " * a, x.shape[a]
        factor = self.pick([each for each in (1, 2, 3, 4, 8) if extent % each == 0])
        forms = (
            *(f"{x}.transpose({a}, {b})", f"{x}.mT", f"{x}.mT.contiguous()", f"{x}.flip({a})"),
            *(f"{x}.flatten({min(a, b)}, {max(a, b)})", f"{x}.unflatten({a}, ({factor}, -1))"),
            *(f"{x}.reshape(-1, {factor})", f"{x}.reshape({x}.shape[::-1])", f"{x}.unsqueeze({a})"),
            *(f"{x}[{before}{cut}]" for cut in ("1:", ":-1", "::2", "1::3", "-3:", "0", "-1")),
            *(f"{x}.chunk(2, {a})[-1]", f"{x}.expand(3, *{x}.shape)", f"{x}.roll(1, {a})"),
            *(f"torch.cat([{x}, {x}[{before}:2]], {a})", f"F.pad({x}, (1, 2))", f"{x}.diagonal(0, {a}, {b})"),
        )
        self.let(self.pick(forms), x.exact)

    def lookup(self, x):
        dim = self.dim(x)
        # The gradient is an atomic add, which Triton's interpreter lacks for bfloat16.
        require(x.shape[dim] and not (self.gradients and x.dtype == torch.bfloat16))
        below = min(x.shape[dim], _VARYING[0])
        if len(x.shape) == 2 and dim == 0:
            self.let(f"F.embedding({self.input((self.size(),), torch.int64, below=below)}, {x})", x.exact)
        else:
            shape = (*x.shape[:dim], self.size(), *x.shape[dim + 1 :])
            self.let(f"{x}.gather({dim}, {self.input(shape, torch.int64, below=below)})", x.exact)

    def cast(self, x):
        to_integer = x.exact and self.chance(0.4)
        dtype = self.pick((torch.int8, torch.uint8, torch.int32, torch.bool) if to_integer else list(FLOATS))
        self.let(f"{x}.to({_spell(dtype)})", to_integer)

    def mutation(self, x):
        """Write to an input: a new one, or one that earlier lines have read."""
        require(not self.gradients and x.dtype in FLOATS)
        inputs = (f"x{position}" for position in range(len(self.inputs)))
        floats = [name for name in inputs if getattr(self.scope[name], "dtype", None) in FLOATS]
        matching = [name for name in floats if self.scope[name].shape == x.shape]
        if floats and self.chance(0.3):
            self.let(f"{self.pick(floats)}{self.pick(('', '[..., 1:]', '[::2]'))}.mul_(-0.5)")
        else:
            target = self.pick(matching) if matching and self.chance(0.7) else self.input(x.shape, x.dtype)
            self.let(f"{target}.{self.pick(('add_', 'copy_', 'mul_'))}({x} * 0.5)")
        for value in self.values:
            value.exact = False

    def step(self, write):
        x = self.values[-1] if self.chance(0.65) else self.pick(self.values)
        lengths = [(each, len(each)) for each in (self.inputs, self.lines, self.values, self.frozen)]
        try:
            write(x)
        except (Unsuitable, RuntimeError, IndexError, ValueError, OverflowError):
            for each, length in lengths:
                del each[length:]
        else:
            x.used = True

    def source(self):
        shape = [self.size() for _ in range(self.pick((2, 2, 2, 3)))]
        if self.chance(0.1):
            shape = [self.pick((1, 2, 3)), self.pick((257, 1024, 1500, 3001))][:: self.pick((1, -1))]
        is_aimed = self.chance(0.35)
        dtype = self.pick((torch.int8, *_INTEGERS) if not is_aimed and self.chance(0.12) else list(FLOATS))
        self.values.append(self.input(shape, dtype))
        anchors = (self.matmul, self.matmul, self.siblings, self.reduction, self.reduction, self.norm)
        anchors += (self.attention, self.pick((self.adapter, self.head)), self.chain)
        anchors += (self.pick((self.narrow_weights, self.narrow_weights, self.fp8_product, self.experts)),)
        around = (*[self.pointwise] * 4, *[self.view] * 4, self.cast, self.lookup, self.mutation)
        rare = (self.picked_rows, self.write_rows, self.size_as_scalar, self.size_as_scalar)
        if is_aimed:
            steps = [self.pick(self.aimed_steps()), *self.some(around)[:1]]
        else:
            steps = []
            for _ in range(self.pick((1, 1, 2) if self.gradients else (1, 2, 2, 3))):
                steps += (*self.some(around), self.pick(anchors), *self.some(around), *self.seldom(rare))
        for write in steps:
            self.step(write)
        outputs = [each.name for each in self.values if not each.used or self.chance(0.1)]
        arguments = ", ".join(f"x{position}" for position in range(len(self.inputs)))
        sizes = self.sizes + [0] * (self.dynamic and self.chance(0.2))
        lines = [
            _HEADER + f"SIZES, DYNAMIC, GRADIENTS = {sizes}, {self.dynamic}, {self.gradients}",
            f"OVERLAP, FROZEN, WRITTEN_LATER = {self.overlap}, {self.frozen}, {self.written_later}",
            f"TIES_MAY_FLIP = {self.ties_may_flip}",
            f"OPTIONS = {dict(claim=self.pick(self.claims), **self.options)}\n\n",
            "def inputs(n):\n    return [",
            *(f"        {text},  # x{position}" for position, text in enumerate(self.inputs)),
            f"    ]\n\n\ndef program({arguments}):",
            *(f"    {line}" for line in self.lines),
            f"    return [{', '.join(outputs)}]\n",
        ]
        return "\n".join(lines)

    def seldom(self, steps):
        return [self.pick(steps)] * self.chance(0.25)

    def some(self, steps):
        return [self.pick(steps) for _ in range(self.pick((0, 1, 1, 2, 3)))]


def _broadcasts(first, second):
    return all(a == b or 1 in (a, b) for a, b in zip(first[::-1], second[::-1], strict=False))
