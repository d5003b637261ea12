"""One module per method: a function from a `Setup`, or from a base method, to a `Method`."""

from cljax.compat import keep_hidden_modules
from cljax.methods.agem import agem
from cljax.methods.analytic import analytic
from cljax.methods.averaging import with_turn_average, with_weight_average
from cljax.methods.buffer_head import with_buffer_head
from cljax.methods.cls_er import cls_er
from cljax.methods.co2l import co2l
from cljax.methods.coda_prompt import coda_prompt
from cljax.methods.der import der, derpp
from cljax.methods.dualprompt import dualprompt
from cljax.methods.er import er
from cljax.methods.er_ace import er_ace
from cljax.methods.ewc import ewc
from cljax.methods.fecam import fecam
from cljax.methods.fetril import fetril
from cljax.methods.gdumb import gdumb
from cljax.methods.icarl import icarl
from cljax.methods.l2p import l2p
from cljax.methods.lwf import lwf
from cljax.methods.mir import mir
from cljax.methods.oewc import oewc
from cljax.methods.owm import owm
from cljax.methods.pass_ import pass_
from cljax.methods.randumb import randumb
from cljax.methods.ranpac import ranpac
from cljax.methods.rrr import rrr
from cljax.methods.s2c2il import s2c2il
from cljax.methods.scr import scr
from cljax.methods.sgd import joint, sgd
from cljax.methods.si import si
from cljax.methods.simclr import simclr
from cljax.methods.simplecil import aper, simplecil
from cljax.methods.slca import slca
from cljax.methods.tarc import tarc
from cljax.methods.tarc_plus import tarc_plus
from cljax.steps.composition import chain
from cljax.steps.setup import Setup
from cljax.steps.supervised import Forward, Rule, Supervised, supervised

__all__ = [
    "Forward",
    "Rule",
    "Setup",
    "Supervised",
    "agem",
    "analytic",
    "aper",
    "chain",
    "cls_er",
    "co2l",
    "coda_prompt",
    "der",
    "derpp",
    "dualprompt",
    "er",
    "er_ace",
    "ewc",
    "fecam",
    "fetril",
    "gdumb",
    "icarl",
    "joint",
    "l2p",
    "lwf",
    "mir",
    "oewc",
    "owm",
    "pass_",
    "randumb",
    "ranpac",
    "rrr",
    "s2c2il",
    "scr",
    "sgd",
    "si",
    "simclr",
    "simplecil",
    "slca",
    "supervised",
    "tarc",
    "tarc_plus",
    "with_buffer_head",
    "with_turn_average",
    "with_weight_average",
]
keep_hidden_modules(__name__)
