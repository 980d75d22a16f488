import pytest

import numscope
from numscope.errors import InputError
from numscope.formats import PRESETS, RECIPES, casts_for_role, parse_recipe, parse_scheme
from numscope.formats.options import OPTIONS

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        ("MXFP4:Rule=Floor:block=16", "mxfp4:block=16:rule=floor"),
        (" mxfp8 : rule = rceil ", "mxfp8"),
        ("mxfp8:rule=max", "mxfp8:rule=floor"),
        ("mxint8:rule=floor", "mxint8"),
        ("hifp8", "hif8"),
        ("int4:group=032", "int4:group=32"),
        ("fp8:shift=-1", "fp8:shift=-1"),
        ("fp8_block:variant=torchao:pow2=false", "fp8_block:variant=torchao"),
        ("fp8_block:variant=torchao:pow2=true", "fp8_block:pow2=true:variant=torchao"),
        ("fp8_delayed:element=E5M2", "fp8_delayed:element=e5m2"),
        ("nvfp4:hadamard=16", "nvfp4:hadamard=true"),
        ("mxfp4:hadamard=128", "mxfp4:hadamard=128"),
        ("nvfp4:search=4over6:search_error=squared:e4m3_max=256", "nvfp4:search=4over6"),
        ("nvfp4:search=4over6:e4m3_max=448", "nvfp4:e4m3_max=448:search=4over6"),
        ("nvfp4:search=none:e4m3_max=448:outer=tensor:clip=true:hadamard=false", "nvfp4"),
    ],
)
def test_names_are_canonical(typed, canonical):
    assert parse_recipe(typed).name == canonical
    assert parse_recipe(canonical) == parse_recipe(typed)


def test_every_option_survives_its_canonical_name():
    tried = set()
    for base in RECIPES.values():
        for option in (option for option in OPTIONS if base.scaling in option.scalings):
            for value in [*option.words, *option.numbers[:2]]:
                try:
                    recipe = parse_recipe(f"{base.name}:{option.key}={value}")
                except InputError:
                    continue
                assert getattr(recipe, option.attribute) == option.read(str(value))
                assert parse_recipe(recipe.name) == recipe
                tried.add(id(option))
    assert len(tried) == len(OPTIONS)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("mxfp-4", "Unknown recipe 'mxfp-4'. Did you mean 'mxfp4'"),
        ("", "Unknown recipe ''"),
        ("mxfp4:blok=16", "no option 'blok'. Did you mean 'block'"),
        ("mxfp4:block=0", "1 to 1048576, row, tensor"),
        ("mxfp4:rule=flor", "Did you mean 'floor'"),
        ("mxfp4:floor", "key=value"),
        ("mxfp4:block=16:block=8", "twice"),
        ("fp8:square=true", "Square tiles need"),
        ("mxfp4:hadamard=true:block=8", "multiple of 16"),
        ("nvfp4:seed=3", "rounding=stochastic"),
        ("fp8:element=bf16", "cannot hold its scales"),
        ("te_nvfp4:seed=1", "takes no options"),
        ("fp8" * 1000, "at most 300"),
        (8, "not int"),
    ],
)
def test_bad_names_say_what_is_wrong(typed, message):
    with pytest.raises(InputError, match=message):
        parse_scheme(typed)


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("fp8", 8),
        ("mxfp4", 4.25),
        ("nvfp4", 4.5),
        ("fp8_block", 8.25),
        ("int4", 5),
        ("mxfp6", 6.25),
    ],
)
def test_bits_per_value_include_scales(name, bits):
    assert parse_recipe(name).bits_per_value == bits


def described(role, *names):
    casts = casts_for_role(role, tuple(map(parse_scheme, names)))
    return [(cast.recipe.name, cast.axis, cast.gemm) for cast in casts]


def test_operands_are_blocked_along_each_gemms_summed_axis():
    assert described("input", "mxfp8") == [("mxfp8", -1, "fprop"), ("mxfp8", 0, "wgrad")]
    assert described("weight", "mxfp8") == [("mxfp8", -1, "fprop"), ("mxfp8", 0, "dgrad")]
    assert described("grad_output", "mxfp8") == [("mxfp8", -1, "dgrad"), ("mxfp8", 0, "wgrad")]
    assert described("custom", "mxfp8") == [("mxfp8", -1, None), ("mxfp8", 0, None)]
    assert described("weight", "fp8", "fp8_block2d") == [
        ("fp8", None, None),
        ("fp8_block2d", None, None),
    ]


def test_results_are_measured_only_in_16_bit_casts():
    assert described("output", "fp16", "fp8", "mxfp8", *PRESETS) == [("fp16", None, None)]


def test_presets_give_each_operand_its_librarys_recipe():
    assert described("grad_output", "te_current", "te_delayed") == [
        ("fp8_e5m2", None, None),
        ("fp8_delayed:element=e5m2", None, None),
    ]
    assert described("weight", "te_nvfp4", "deepseek") == [
        ("nvfp4:square=true", None, None),
        ("fp8_block2d:variant=deepseek", None, None),
    ]
    assert described("input", "te_nvfp4") == [
        ("nvfp4", -1, "fprop"),
        ("nvfp4:hadamard=true", 0, "wgrad"),
    ]
    assert described("grad_output", "te_nvfp4") == [
        ("nvfp4:rounding=stochastic", -1, "dgrad"),
        ("nvfp4:hadamard=true:rounding=stochastic", 0, "wgrad"),
    ]


def test_a_defined_recipe_can_restate_a_built_in_one():
    mine = numscope.define_recipe("Mine", exponent_bits=2, mantissa_bits=1, block=16, rule="floor")
    built_in = parse_recipe("mxfp4:block=16:rule=floor")
    assert (mine.name, mine.element.max_value) == ("mine", 6)
    assert (mine.scaling, mine.block, mine.rule) == (built_in.scaling, 16, "floor")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "fp8"}, "built-in"),
        ({"name": "a:b"}, "must start with a letter"),
        ({"exponent_bits": 9}, "1 to 8"),
        ({"exponent_bits": 8}, "work in float32"),
        ({"exponent_bits": 1, "specials": "ieee"}, "no normal value"),
        ({"mantissa_bits": 2.5}, "whole number"),
        ({"specials": "inf"}, "ieee, nan, fnuz, none"),
        ({"rule": "round"}, "rule cannot be 'round'"),
        ({"colour": "red"}, "no option 'colour'"),
    ],
)
def test_bad_definitions_say_what_is_wrong(arguments, message):
    with pytest.raises(InputError, match=message):
        numscope.define_recipe(**{"name": "x", "exponent_bits": 3, "mantissa_bits": 2, **arguments})
