"""What holds for each standard operator, whatever its attributes. Passes and backends ask here.

Every operator of `ops/` stands in one row of the table. One that the standard expands into others needs to
only for a trait.
"""

from typing import TypeAlias

import onnx_ir as ir

Trait: TypeAlias = int  # a bit for each, so that `|` joins them

NONE = 0
# Each entry of the result comes from the entries at its own place in the inputs, once those are broadcast.
ELEMENTWISE = 1 << 0
# The result is the first input in another shape.
RESHAPES = 1 << 1
# The result is the first input in another type.
CASTS = 1 << 2
# Each entry is a copy of one of the first input (for Concat, of any), which the other inputs pick by place.
REARRANGES = 1 << 3
# A result with the first input's type and number of entries holds that input's very bytes.
KEEPS_ORDER = 1 << 4
# It moves, converts or fills in entries, and so adds nothing to a count of operations.
NO_ARITHMETIC = 1 << 5
# Each entry is known to be a copy, a choice or one correctly rounded operation, in any engine.
EXACT = 1 << 6
# It compares, so a NaN that goes in can come out as an ordinary choice or number.
HIDES_NAN = 1 << 7
# It mixes its entries through weights, so that what comes out is a new quantity.
LAYER = 1 << 8
# It runs over time steps, with its states in the inputs from 5 on and the outputs from 1 on.
RECURRENT = 1 << 9
# Its function in `ops/` calls BLAS.
USES_BLAS = 1 << 10
# Its function in `ops/` can give a row other last bits in another batch: BLAS and einsum choose their order
# of addition by the shapes, and `power` its formula by the strides.
VARIES_WITH_BATCH = 1 << 11
# It draws random numbers.
SAMPLES = 1 << 12

_ROWS = {
    ELEMENTWISE: """
        Acos Acosh Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Celu Cos Cosh
        Elu Erf Exp Expm1 Gelu HardSigmoid HardSwish Log Log1p Mean Mish Mod PRelu Reciprocal Round Selu
        Shrink Sigmoid Sin Sinh Softplus Softsign Sqrt Sum Swish Tan Tanh ThresholdedRelu""",
    ELEMENTWISE | EXACT: """
        Abs Add And Ceil Div Equal Floor IsInf IsNaN LeakyRelu Mul Neg Not Or Relu Sub Where Xor""",
    ELEMENTWISE | EXACT | HIDES_NAN: "Clip Greater GreaterOrEqual Less LessOrEqual Max Min Sign",
    ELEMENTWISE | VARIES_WITH_BATCH: "Pow",
    ELEMENTWISE | CASTS | KEEPS_ORDER | NO_ARITHMETIC: "CastLike",
    ELEMENTWISE | CASTS | KEEPS_ORDER | NO_ARITHMETIC | EXACT: "Cast",
    ELEMENTWISE | RESHAPES | KEEPS_ORDER | NO_ARITHMETIC | EXACT: "Identity",
    RESHAPES | KEEPS_ORDER | NO_ARITHMETIC | EXACT: "Flatten Reshape Squeeze Unsqueeze",
    REARRANGES | NO_ARITHMETIC | EXACT: "Gather Slice Split Transpose",
    REARRANGES | KEEPS_ORDER | NO_ARITHMETIC | EXACT: "Concat Expand Tile",
    NO_ARITHMETIC: """
        Constant ConstantOfShape DepthToSpace Dropout GatherND Range ScatterElements ScatterND Shape Size
        SpaceToDepth""",
    NO_ARITHMETIC | EXACT: "GatherElements OneHot Pad",
    LAYER | USES_BLAS: "Conv ConvInteger ConvTranspose MatMulInteger QLinearConv QLinearMatMul",
    LAYER | USES_BLAS | VARIES_WITH_BATCH: "Einsum Gemm MatMul",
    LAYER | RECURRENT | USES_BLAS | VARIES_WITH_BATCH: "GRU LSTM RNN",
    USES_BLAS: "Det",
    EXACT: "MaxPool ReduceMax ReduceMin",
    EXACT | HIDES_NAN: "ArgMax ArgMin",
    HIDES_NAN: "Hardmax TopK",
    SAMPLES: "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    NONE: """
        AveragePool BatchNormalization BitCast Compress CumProd CumSum DequantizeLinear EyeLike
        GlobalAveragePool GlobalLpPool GlobalMaxPool If InstanceNormalization LRN LayerNormalization
        LogSoftmax Loop LpNormalization LpPool NonZero QuantizeLinear ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare Resize ReverseSequence Scan Scatter
        Softmax TensorScatter Trilu Unique Upsample""",
}
TRAITS: dict[str, Trait] = {name: row for row, names in _ROWS.items() for name in names.split()}


def has(node: ir.Node, traits: Trait) -> bool:
    """Whether a node is a standard operator with any of these traits."""
    return not node.domain and bool(TRAITS.get(node.op_type, NONE) & traits)


def having(traits: Trait) -> frozenset[str]:
    """The names of the operators with any of these traits."""
    return frozenset(name for name, row in TRAITS.items() if row & traits)
