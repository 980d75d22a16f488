"""Number formats, recipes, schemes and roles, as data. Nothing here touches a tensor."""

from numscope.formats.composition import define_scheme, scheme_definition
from numscope.formats.custom import define_recipe
from numscope.formats.elements import ElementFormat
from numscope.formats.names import PRESETS, parse_recipe, parse_scheme
from numscope.formats.operand_casts import OperandCast, casts_for_role
from numscope.formats.recipes import DEFAULT_RECIPES, RECIPES, Recipe, Scaling
from numscope.formats.roles import Gemm
from numscope.formats.schemes import Scheme
