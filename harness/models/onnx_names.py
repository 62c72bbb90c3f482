"""The ONNX ops that are a catalogue op under another name."""

SAME: dict[str, str] = {
    "Abs": "abs", "Neg": "negative", "Sign": "sign", "Floor": "floor", "Ceil": "ceil",
    "Round": "round", "Reciprocal": "reciprocal", "Sqrt": "sqrt", "Exp": "exp", "Log": "log",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan",
    "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh", "Erf": "erf", "IsNaN": "isnan",
    "Relu": "relu", "Sigmoid": "sigmoid", "Softplus": "softplus", "Mish": "mish",
    "HardSwish": "hardswish", "Identity": "assign",
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Pow": "pow",
    "Max": "maximum", "Min": "minimum", "MatMul": "matmul",
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal", "Where": "where",
    "Not": "logical_not", "And": "logical_and", "Or": "logical_or",
}  # fmt: skip
"""From ONNX's name to ours: the same inputs, and our attributes at their defaults.

ONNX's op may take more: any number of inputs for Max and Min, integers for Div, Pow and MatMul.
"""
