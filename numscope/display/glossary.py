"""The meaning of each term that the dashboard, the terminal and the manual use.

`docs/glossary.md` is generated from it, and the dashboard shows a meaning where its term stands.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Term:
    name: str
    topic: str
    meaning: str
    # A regular expression for the ways in which it is written, for both Python and JavaScript.
    pattern: str


# A topic follows `#`. An entry is a name, then after `=` a pattern of its other spellings, and then
# its meaning on the indented lines.
_ENTRIES = r"""
# Number formats

recipe
    A number format together with the way in which values are scaled and rounded into it, such as
    `fp8` or `mxfp4`. The command `numscope formats` lists them.
preset = te_(current|delayed|block|mxfp8|nvfp4)|deepseek
    A built-in scheme that rounds each operand as a training library does. For example, `te_nvfp4`
    is TransformerEngine's NVFP4 training.
scheme
    The recipe of each operand of a layer's three GEMMs. A plain recipe is the scheme that rounds
    them all alike.
element format = e[2-5]m[1-3](fnuz)?|hif8
    The small floating-point type that holds each value after scaling. E4M3 has 4 exponent bits,
    which give its range, and 3 mantissa bits, which give its precision.
BF16 = bfloat16
    A 16-bit format with the range of float32 and about two decimal digits of precision. Most
    training runs in it, so it is the baseline.
FP16 = float16
    A 16-bit format that is more precise than BF16 but has a much shorter range. Training in it
    needs a loss scale.
FP8 = fp8_\w+
    An 8-bit floating-point format. The recipe `fp8` has one scale for a whole tensor, and its
    variants have one for each row or block, or take it from earlier steps.
MX formats = mx(fp[468]|int8)(_e\dm\d)?
    Formats in which each block of 32 values shares a scale that is a power of two. The number in
    `mxfp8`, `mxfp6` or `mxfp4` is the bits of each value.
NVFP4
    NVIDIA's 4-bit format. Each block of 16 values shares an 8-bit scale, under a second scale for
    the whole tensor.
scale = scaling
    The factor that moves a tensor, or a block of it, into the range of its element format before
    rounding. The largest value usually sets it.
block
    In a recipe, a run of neighbouring values that share one scale. In a model, one of its repeated
    units, such as `layers.3`.
delayed scaling
    Taking a tensor's scale from its largest values on earlier steps. It clips when a tensor grows
    suddenly.
bits per value = bits
    The storage that a recipe needs for one value, with its share of the scales.
Hadamard = hadamard transform
    A rotation that mixes neighbouring values before rounding, so that one outlier is spread over
    many values. Both operands get the same rotation, so it cancels in their product.
stochastic rounding
    Rounding up or down at random, with the nearer value the likelier. Each error is larger than
    with rounding to nearest, but the errors average to zero.
high precision = (stays?|keep|kept) high
    The precision that the model already trains in, usually BF16. A layer that stays high is not
    rounded to the recipe.

# Layers and their tensors

module
    A part of a PyTorch model, named as `named_modules()` names it. A layer is a module that
    numscope records, usually a linear one.
GEMM
    A matrix multiplication. Training a linear layer takes three: fprop, dgrad and wgrad.
fprop
    A layer's GEMM in the forward pass. It multiplies the input by the weight to give the output.
dgrad
    The GEMM that passes the gradient back through a layer. It multiplies the output's gradient by
    the weight to give the input's gradient.
wgrad
    The GEMM that gives a weight's gradient. It multiplies the output's gradient by the input.
operand
    One of the two tensors that a GEMM multiplies. Training in low precision rounds the operands,
    and keeps the result in high precision.
role
    What a tensor is to its layer, such as its `input`, its `weight` or its `output`. A role that
    begins with `grad_` is a gradient.
grad_output
    The gradient of the loss with respect to a layer's output. It is an operand of dgrad and wgrad.
grad_input
    The gradient of the loss with respect to a layer's input. It is the result of dgrad.
grad_weight
    The gradient of a weight from one call of its layer. It is the result of wgrad.
param = param_(grad|state)
    A parameter as the optimizer sees it. `param_grad` is its whole gradient for a step, and
    `param_state` is what the optimizer keeps for it.
attention operands = probs|grad_(scores|probs|query|key|value)
    Attention multiplies `query` by `key` to get scores, turns those into the probabilities `probs`,
    and multiplies them by `value`. The roles that begin with `grad_` are their gradients.
channel = (input|output) features?
    One feature of a tensor: a column, when the tensor is laid out with a row for each token.
token
    One position of the model's input, such as a piece of a word. It is one row of an activation.
head
    In attention, one of the parts that work side by side. The head of a model is its last layer,
    which gives the predictions.
expert
    One of the parallel networks in a mixture-of-experts layer. A router sends each token to a few
    of them, so an expert may get no tokens at all.
order of execution
    The order in which the forward pass runs the layers. The backward pass runs them in reverse.
FLOPs = flop|tflop/s
    Floating-point operations, which measure the work of a GEMM. TFLOP/s is trillions of them in a
    second.

# Figures about a tensor

amax = (largest|smallest) magnitudes?|magnitudes?
    A value's magnitude is its size without its sign, and amax is the largest magnitude in a tensor
    or block. The smallest magnitude leaves zeros out.
RMS
    Root mean square: the typical size of a tensor's values.
norm = l[12] norms?|gradient norms?|grad_norm
    The length of a tensor as one vector. The L2 norm is the root of the sum of the squares, and the
    L1 norm is the sum of the magnitudes.
energy
    The sum of the squares of some values. A channel with most of a tensor's energy dominates it.
kurtosis
    How heavy the tails of a distribution are. It is 3 for a normal distribution, and far more when
    a few outliers dominate.
skewness
    How lopsided a distribution is. It is 0 if both signs are alike, and positive if the long tail
    is on the positive side.
outlier
    A value that is far larger than the rest of its tensor. It sets the scale for all values that
    share one with it, so those lose precision.
binade
    The range from one power of two to the next. A tensor that spans more binades than a format has
    cannot fit it with any one scale.
NaN and inf = nans?|infs?|non-finite
    The results of arithmetic that has failed: "not a number", and infinity. Either one spreads to
    all that is computed from it.
SQNR = db
    Signal to quantization noise ratio: how much larger a tensor is than its rounding error, in
    decibels (dB). Higher is better, and each 6 dB is one more good bit.
underflow = flushe[sd]
    A value underflows when it is not zero, but is so small that it is rounded to zero. It is then
    said to be flushed.
overflow = clipped
    A value overflows when it is beyond the largest that the format holds. It is then clipped to
    that largest value, or becomes inf in FP16 and BF16.
subnormal
    A value just above underflow, where the format has fewer bits of precision than usual.
gain
    The factor by which rounding stretches a tensor on average, Σ q·x / Σ x² for values x that are
    rounded to q. A gain under 1 means that the recipe shrinks values, which is a bias.
fingerprint
    The count of each 16-bit pattern in a tensor. It takes a few kilobytes, and gives the tensor's
    histogram and the errors of recipes that have one scale for the tensor.
raw tensor = raw values
    A tensor whose every value was stored, and not only its statistics. Capture keeps one only if
    you ask with `raw`.

# Verdicts and plans

verdict = safe|marginal|unsafe
    The prediction of whether training in a recipe will do as well as in high precision: safe,
    marginal (too close to call), unsafe, or unknown (not seen in full). A marginal layer must stay
    high for the others to be safe.
score = scored
    A measurement, made at capture, of how much a recipe's rounding in one GEMM would disturb the
    gradients. Verdicts and plans follow from the scores.
damage
    What rounding one GEMM adds to the squared relative error of the weights' gradients. Damage adds
    up over GEMMs and layers.
gradient error
    How far rounding moves the weights' gradients, as a share of their size. It is the square root
    of the damage.
batch noise = batch's (own )?noise
    The error that the gradient has anyway, because a batch is only a sample of the data. Rounding
    does little harm while its error is well under this noise.
bias
    Rounding error that points the same way for many tokens. It does not average out as noise does
    and often harms more, so it counts four times against safe, but only once towards unsafe.
probe = estimate[sd]
    One more forward and backward pass on a captured step, which measures the scores that are
    otherwise estimated. Turn it on with `run --probe` or `probe=True`.
threshold
    An optional limit of your own on each tensor's SQNR, underflow or overflow.
rolled up
    Shown as one row for all layers whose names differ only in their numbers, such as
    `layers.{0-29}.mlp.down_proj`. The row has the worst verdict among them.
plan
    A choice of recipe for each GEMM of each layer, kept in a YAML file. It puts as much as it can
    in low precision for the least damage, or for the least loss gap if it plans fprop alone.
budget
    What a plan tries to save: FLOPs in high precision, memory or GEMM time.
card
    The GPU whose published speeds and memory the cost model uses, such as the H100.
simulation = simulated
    Training with each operand rounded to a recipe, but multiplied in ordinary precision. It shows
    how a format trains on hardware that lacks it.
trial
    Short training runs of your own script, one for each recipe, whose losses are compared. It
    confirms what a verdict only predicts.
held-out loss
    The loss on data that the run did not train on.
loss gap = gap
    One run's loss minus that of the run it is compared with. A positive gap is worse.

# Runs

run
    One training job as numscope stores it, under a name.
store
    The folder or bucket that holds your runs. It is `numscope-data` unless you choose another.
capture = captured
    Recording figures about a model's tensors while it trains. It happens only on some steps, which
    are the captured steps, and it changes nothing in training.
step
    One update of the weights by the optimizer, counted from 0.
micro-batch = micro-batches
    One forward and backward pass. A step has several if gradients are accumulated.
rank
    One process of a distributed job, usually with one GPU. Ranks are numbered from 0.
attempt
    One try at some steps of a run. When a resumed job repeats steps, they are stored as the next
    attempt, and answers use the latest.
watch = watched
    A cheap check of every step, captured or not, for NaN, inf and spikes. Turn it on with
    `run --watch` or `watch=True`.
scalar
    One number for each step, such as the loss or the learning rate.
alert = events?
    A warning that something has gone wrong in training, such as a NaN or a spike in the loss. An
    event is anything that capture noted, and alerts are the serious ones.
diagnosis = diagnoses
    A named cause of trouble in a run, with its layer, the step on which it began, and a remedy.
heartbeat = last sign of life
    A note that each rank writes regularly while it runs. If the notes stop, the process has died or
    has lost its way to the store.
loss scale = loss scaler|gradscaler
    A factor on the loss that keeps small gradients from underflowing in FP16. The loss scaler
    lowers it, and skips the step, whenever a gradient overflows.
master copy = master (copies|weights?)
    The float32 copy of a weight that the optimizer updates, while the model computes with a rounded
    one. Without it, small updates can be lost.
optimizer state = moments?
    What the optimizer remembers for each parameter. Adam keeps two moments, which are running means
    of the gradient and of its square.
covered
    Let through by the filter, such as a choice of steps or layers. An answer is only about what is
    covered.
segment
    The tensors that were written to the store together. Analyses count their progress in segments.
tensor id = tensor_id
    The number of one stored tensor. It is the same in SQL, in commands and in the dashboard.
glob
    A pattern for names, in which `*` stands for any text, such as `*.mlp.*`.

# Comparisons

trace
    A record of every module's values in a pass, made with `capture.trace`. Two traces show where
    two implementations disagree.
tolerance
    The largest difference that still counts as equal. Between two traces, it is what rounding alone
    can explain.
log-probability = log-probabilities
    The logarithm of the probability that the model gave to a token. Two implementations that agree
    give the same one.
"""


def _terms() -> dict[str, Term]:
    terms, topic = {}, ""
    for entry in re.split(r"\n+(?=\S)", _ENTRIES.strip()):
        first, _, meaning = entry.partition("\n")
        if first.startswith("# "):
            topic = first[2:]
        else:
            name, *others = first.split(" = ")
            pattern = "|".join([f"{name}s?", *others])
            terms[name] = Term(name, topic, " ".join(meaning.split()), pattern)
    return terms


TERMS = _terms()


def meaning(word: str) -> str:
    """Return the meaning of a term, by its name or by any other spelling of it."""
    for term in TERMS.values():
        if re.fullmatch(term.pattern, word, re.IGNORECASE):
            return term.meaning
    raise KeyError(word)
