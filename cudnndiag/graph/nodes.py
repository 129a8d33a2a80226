"""How each kind of node maps to the backend API: the attribute behind every name in cuDNN's JSON.

Nodes that wait for another GPU or stream (signals, and norms with peers) are left out, since alone they never end.
"""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from cudnndiag.core.dtypes import ALL_DTYPES
from cudnndiag.graph.graph import Graph, Node

# The attribute of each setting and its type, in the order in which they are set. "SCALE" is a float or a double.
Settings = Mapping[str, tuple[str, str]]


class Function(NamedTuple):
    """The second descriptor of a node, which holds its settings."""

    name: str  # of its kind, and the prefix of its attributes
    attribute: str  # of the node, that takes it
    settings: Settings


class Recipe(NamedTuple):
    prefix: str  # of the node's attributes, after CUDNN_ATTR_OPERATION_
    ports: dict[str, str]
    settings: Settings = MappingProxyType({})
    function: Function | None = None


_SCALES = {"alpha": ("ALPHA", "SCALE"), "beta": ("BETA", "SCALE")}
_PRECISION = {"mathPrec": ("MATH_PREC", "DATA_TYPE")}
_COMPUTE = {"mathPrec": ("COMP_TYPE", "DATA_TYPE")}
_X_AND_Y = {"X": "XDESC", "Y": "YDESC"}
_CONVOLUTION = Function("CONVOLUTION", "CONV_DESC", _COMPUTE | {
    "mode": ("CONV_MODE", "CONVOLUTION_MODE"), "nbSpatialDims": ("SPATIAL_DIMS", "INT64"),
    "pad_lower": ("PRE_PADDINGS", "INT64"), "pad_upper": ("POST_PADDINGS", "INT64"),
    "dilation": ("DILATIONS", "INT64"), "stride": ("FILTER_STRIDES", "INT64"),
})  # fmt: skip
_POINTWISE = Function("POINTWISE", "PW_DESCRIPTOR", {
    "pointwiseMode": ("MODE", "POINTWISE_MODE"), **_PRECISION, "axis": ("AXIS", "INT64"),
    "lowerClip": ("RELU_LOWER_CLIP", "DOUBLE"), "upperClip": ("RELU_UPPER_CLIP", "DOUBLE"),
    "lowerClipSlope": ("RELU_LOWER_CLIP_SLOPE", "DOUBLE"), "alpha": ("ELU_ALPHA", "DOUBLE"),
    "softplusBeta": ("SOFTPLUS_BETA", "DOUBLE"), "swishBeta": ("SWISH_BETA", "DOUBLE"),
})  # fmt: skip
_RESAMPLE = Function("RESAMPLE", "DESC", {
    "compType": ("COMP_TYPE", "DATA_TYPE"), "nanOpt": ("NAN_PROPAGATION", "NAN_PROPOGATION"),
    "mode": ("MODE", "RESAMPLE_MODE"), "nbSpatialDims": ("SPATIAL_DIMS", "INT64"),
    "windowDim": ("WINDOW_DIMS", "FRACTION"), "stride": ("STRIDES", "FRACTION"),
    "prePad": ("PRE_PADDINGS", "FRACTION"), "postPad": ("POST_PADDINGS", "FRACTION"),
    "paddingMode": ("PADDING_MODE", "PADDING_MODE"),
})  # fmt: skip
_RNG = Function("RNG", "DESC", {
    "distribution": ("DISTRIBUTION", "RNG_DISTRIBUTION"),
    "bernoulli_dist_probability": ("BERNOULLI_DIST_PROBABILITY", "DOUBLE"),
    "uniform_dist_min": ("UNIFORM_DIST_MINIMUM", "DOUBLE"), "uniform_dist_max": ("UNIFORM_DIST_MAXIMUM", "DOUBLE"),
    "normal_dist_mean": ("NORMAL_DIST_MEAN", "DOUBLE"),
    "normal_dist_std_dev": ("NORMAL_DIST_STANDARD_DEVIATION", "DOUBLE"),
})  # fmt: skip
_NORM = {
    "X": "XDESC", "Mean": "MEAN_DESC", "InvVariance": "INV_VARIANCE_DESC", "Scale": "SCALE_DESC",
    "epsilonDesc": "EPSILON_DESC",
}  # fmt: skip
_BLOCKS = _PRECISION | {"block_size": ("BLOCK_SIZE", "INT32")}

RECIPES = {
    "CONVOLUTION_FORWARD": Recipe("CONVOLUTION_FORWARD", {"X": "X", "W": "W", "Y": "Y"}, _SCALES, _CONVOLUTION),
    "CONVOLUTION_BACKWARD_DATA": Recipe(
        "CONVOLUTION_BWD_DATA", {"dX": "DX", "W": "W", "dY": "DY"}, _SCALES, _CONVOLUTION
    ),
    "CONVOLUTION_BACKWARD_FILTER": Recipe(
        "CONVOLUTION_BWD_FILTER", {"X": "X", "dW": "DW", "dY": "DY"}, _SCALES, _CONVOLUTION
    ),
    "POINTWISE": Recipe(
        "POINTWISE", _X_AND_Y | {"B": "BDESC", "T": "TDESC", "dX": "DXDESC", "dY": "DYDESC"},
        {"alpha1": ("ALPHA1", "SCALE"), "alpha2": ("ALPHA2", "SCALE")}, _POINTWISE,
    ),
    "MATMUL": Recipe("MATMUL", {
        "matA": "ADESC", "matB": "BDESC", "matC": "CDESC", "mOverride": "GEMM_M_OVERRIDE_DESC",
        "nOverride": "GEMM_N_OVERRIDE_DESC", "kOverride": "GEMM_K_OVERRIDE_DESC",
    }, {}, Function("MATMUL", "DESC", _COMPUTE | {"paddingValue": ("PADDING_VALUE", "SCALE")})),
    "REDUCTION": Recipe("REDUCTION", _X_AND_Y, {}, Function("REDUCTION", "DESC", _COMPUTE | {
        "reductionOp": ("OPERATOR", "REDUCTION_OPERATOR_TYPE"), "isDeterministic": ("IS_DETERMINISTIC", "BOOLEAN"),
    })),
    "RESHAPE": Recipe("RESHAPE", _X_AND_Y),
    "RNG": Recipe(
        "RNG", {"Y": "YDESC", "seedTensor": "SEED", "offset": "OFFSET_DESC"}, {"seed": ("SEED", "INT64")}, _RNG
    ),
    "SDPA_FWD": Recipe("SDPA_FWD", {
        "Q": "QDESC", "K": "KDESC", "V": "VDESC", "O": "ODESC", "stats": "STATSDESC", "scale": "SCALEDESC",
        "seqLenQ": "SEQ_LEN_QDESC", "seqLenKV": "SEQ_LEN_KVDESC",
        "blockMask": "BLOCK_MASK_DESC", "pageTableK": "PAGE_TABLE_KDESC", "pageTableV": "PAGE_TABLE_VDESC",
    }),
    "SDPA_BWD": Recipe("SDPA_BWD", {
        "qDesc": "QDESC", "kDesc": "KDESC", "vDesc": "VDESC", "oDesc": "ODESC", "statsDesc": "STATSDESC",
        "scaleDesc": "SCALEDESC", "dODesc": "DODDESC", "dQDesc": "DQDESC", "dKDesc": "DKDESC", "dVDesc": "DVDESC",
    }),
    "PAGED_CACHE_LOAD": Recipe("PAGED_CACHE_LOAD", {
        "container": "CONTAINER_DESC", "sequence": "SEQUENCE_DESC", "pageTable": "PAGE_TABLE_DESC", "Y": "YDESC",
    }),
    "NORM_FORWARD": Recipe("NORM_FWD", _NORM | {
        "Y": "YDESC", "Bias": "BIAS_DESC", "expavgfactorDesc": "EXP_AVG_FACTOR_DESC",
        "InRunningMean": "INPUT_RUNNING_MEAN_DESC", "InRunningVar": "INPUT_RUNNING_VAR_DESC",
        "OutRunningMean": "OUTPUT_RUNNING_MEAN_DESC", "OutRunningVar": "OUTPUT_RUNNING_VAR_DESC",
    }, {"mode": ("MODE", "NORM_MODE"), "fmode": ("PHASE", "NORM_FWD_PHASE")}),
    "NORM_BACKWARD": Recipe(
        "NORM_BWD", _NORM | {"DY": "DYDESC", "DX": "DXDESC", "DScale": "DSCALE_DESC", "DBias": "DBIAS_DESC"},
        {"mode": ("MODE", "NORM_MODE")},
    ),
    "GEN_STATS": Recipe(
        "GENSTATS", {"X": "XDESC", "Sum": "SUMDESC", "SqSum": "SQSUMDESC"},
        _PRECISION | {"mode": ("MODE", "GENSTATS_MODE")},
    ),
    "BN_FINALIZE_STATISTICS": Recipe("BN_FINALIZE", {
        "ySum": "Y_SUM_DESC", "ySqSum": "Y_SQ_SUM_DESC", "bnScale": "SCALE_DESC", "bnBias": "BIAS_DESC",
        "bnEqScale": "EQ_SCALE_DESC", "bnEqBias": "EQ_BIAS_DESC", "bnPrevRunningMean": "PREV_RUNNING_MEAN_DESC",
        "bnPrevRunningVar": "PREV_RUNNING_VAR_DESC", "bnUpdatedRunningMean": "UPDATED_RUNNING_MEAN_DESC",
        "bnUpdatedRunningVar": "UPDATED_RUNNING_VAR_DESC", "bnSavedMean": "SAVED_MEAN_DESC",
        "bnSavedInvStd": "SAVED_INV_STD_DESC", "accumCntValTensor": "ACCUM_COUNT_DESC",
        "epsilonValTensor": "EPSILON_DESC", "expAverageFactorValTensor": "EXP_AVERATE_FACTOR_DESC",
    }, _PRECISION | {"mode": ("STATS_MODE", "BN_FINALIZE_STATS_MODE")}),
    "RESAMPLE_FWD": Recipe("RESAMPLE_FWD", _X_AND_Y | {"Idx": "IDXDESC"}, _SCALES, _RESAMPLE),
    "RESAMPLE_BWD": Recipe(
        "RESAMPLE_BWD", _X_AND_Y | {"dX": "DXDESC", "dY": "DYDESC", "Idx": "IDXDESC"}, _SCALES, _RESAMPLE
    ),
    "CONCAT": Recipe(
        "CONCAT", {"inputDescs": "INPUT_DESCS", "outputDesc": "OUTPUT_DESC"},
        {"axis": ("AXIS", "INT64"), "inplaceIndex": ("INPLACE_INDEX", "INT64")},
    ),
    "BLOCK_SCALE_QUANTIZE": Recipe("BLOCK_SCALE_QUANTIZE", _X_AND_Y | {"scale": "SCALE_DESC"}, _BLOCKS),
    "BLOCK_SCALE_DEQUANTIZE": Recipe(
        "BLOCK_SCALE_DEQUANTIZE", _X_AND_Y | {"scale": "SCALE_DESC"},
        _BLOCKS | {"is_neg_scale": ("NEG_SCALE", "BOOLEAN")},
    ),
    "MOE_GROUPED_MATMUL": Recipe("MOE_GROUPED_MATMUL", {
        "token": "TOKEN_DESC", "weight": "WEIGHT_DESC", "firstTokenOffset": "FIRST_TOKEN_OFFSET_DESC",
        "output": "OUTPUT_DESC", "tokenIndex": "TOKEN_INDEX_DESC", "tokenKs": "TOKEN_KS_DESC",
    }, _PRECISION | {"mode": ("MODE", "MOE_GROUPED_MATMUL_MODE"), "topK": ("TOP_K", "INT32")}),
}  # fmt: skip
_DERIVED = ("groupCount", "paddingDataType")  # these follow from the tensors and from mathPrec


class Attribute(NamedTuple):
    name: str  # after CUDNN_ATTR_
    type: str  # after CUDNN_TYPE_
    value: object


class FunctionDescriptor(NamedTuple):
    kind: str  # after CUDNN_BACKEND_
    settings: list[Attribute]
    attribute: str  # of the node, that takes it


class NodeDescriptor(NamedTuple):
    kind: str
    settings: list[Attribute]
    tensors: dict[str, tuple[int, ...]]  # the uids that each attribute takes
    function: FunctionDescriptor | None


def descriptors_of(node: Node) -> NodeDescriptor:
    """What cuDNN is to be given for a node, from Python or from C. The node must be lowerable."""
    recipe = RECIPES[node.operation]
    prefix = f"OPERATION_{recipe.prefix}"
    tensors = {}
    for name, port in node.ports:
        tensors[f"{prefix}_{recipe.ports[name]}"] = (port,) if isinstance(port, int) else port
    function = None
    if recipe.function:
        name, attribute, table = recipe.function
        function = FunctionDescriptor(f"{name}_DESCRIPTOR", _attributes(node, name, table), f"{prefix}_{attribute}")
    settings = _attributes(node, prefix, recipe.settings)
    return NodeDescriptor(f"OPERATION_{node.operation}_DESCRIPTOR", settings, tensors, function)


def _attributes(node: Node, prefix: str, table: Settings) -> list[Attribute]:
    scale = "DOUBLE" if node.setting("mathPrec") == ALL_DTYPES["f64"].cudnn else "FLOAT"
    settings = _settings_of(node)
    return [
        Attribute(f"{prefix}_{attribute}", scale if type_ == "SCALE" else type_, settings[name])
        for name, (attribute, type_) in table.items()
        if name in settings
    ]


def _settings_of(node: Node) -> dict[str, object]:
    """Its settings as the backend API takes them, with what the JSON abbreviates written out."""
    settings: dict[str, object] = {name: value for name, value in node.settings if name not in _DERIVED}
    if "pad" in settings:
        settings["pad_lower"] = settings["pad_upper"] = settings.pop("pad")
    if node.operation == "POINTWISE" and "beta" in settings:
        swish = "SWISH" in str(settings.get("pointwiseMode"))
        settings["swishBeta" if swish else "softplusBeta"] = settings.pop("beta")
    if node.operation == "GEN_STATS":
        # The JSON omits the only mode there is, and cuDNN reads whatever is in memory where none is set.
        settings.setdefault("mode", "SUM_SQSUM")
    if isinstance(stride := settings.get("stride"), tuple):
        settings.setdefault("nbSpatialDims", len(stride))
    if settings.get("isDeterministic") is False:
        del settings["isDeterministic"]  # the default, and older versions lack the attribute
    return settings


def not_lowerable(graph: Graph) -> list[str]:
    """What keeps the graph from being built again, as in "the node signal"."""
    types = (f"the type {tensor.dtype}" for tensor in graph.tensors if tensor.dtype not in ALL_DTYPES)
    return list(dict.fromkeys((*(part for node in graph.nodes for part in _unknown_parts(node)), *types)))


def _unknown_parts(node: Node) -> Iterator[str]:
    recipe = RECIPES.get(node.operation)
    if recipe is None:
        yield f"the node {node.name}"
        return
    known = (*recipe.settings, *(recipe.function.settings if recipe.function else ()))
    unknown = [name for name, _ in node.ports if name not in recipe.ports]
    unknown += [name for name, value in _settings_of(node).items() if name not in known or value is None]
    yield from (f"{name} of the node {node.name}" for name in unknown)
