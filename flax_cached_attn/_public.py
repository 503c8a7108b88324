"""The public names that need no extra, each given once."""

from flax_cached_attn.attention.rotary import Llama3Scaling as Llama3Scaling
from flax_cached_attn.attention.rotary import Rotary as Rotary
from flax_cached_attn.attention.rotary import YarnScaling as YarnScaling
from flax_cached_attn.cache.files import load_cache as load_cache
from flax_cached_attn.cache.files import save_cache as save_cache
from flax_cached_attn.cache.operations import cache_lengths as cache_lengths
from flax_cached_attn.cache.operations import check_cache as check_cache
from flax_cached_attn.cache.operations import insert_rows as insert_rows
from flax_cached_attn.cache.operations import reset as reset
from flax_cached_attn.cache.operations import resize_cache as resize_cache
from flax_cached_attn.cache.operations import rewind as rewind
from flax_cached_attn.cache.operations import select_rows as select_rows
from flax_cached_attn.cache.operations import with_attention_mask as with_attention_mask
from flax_cached_attn.cache.operations import with_lengths as with_lengths
from flax_cached_attn.decoding.result import Beams as Beams
from flax_cached_attn.decoding.result import FinishReason as FinishReason
from flax_cached_attn.decoding.result import Generation as Generation
from flax_cached_attn.decoding.result import Scores as Scores
from flax_cached_attn.errors import CacheError as CacheError
from flax_cached_attn.errors import CacheOverflowError as CacheOverflowError
from flax_cached_attn.errors import CheckpointError as CheckpointError
from flax_cached_attn.errors import ModelContractError as ModelContractError
from flax_cached_attn.errors import UnfinishedAnswerError as UnfinishedAnswerError
from flax_cached_attn.generation.beam import beam_search as beam_search
from flax_cached_attn.generation.drafts import Draft as Draft
from flax_cached_attn.generation.drafts import PromptLookup as PromptLookup
from flax_cached_attn.generation.engine import Engine as Engine
from flax_cached_attn.generation.generate import generate as generate
from flax_cached_attn.generation.generate import stream as stream
from flax_cached_attn.generation.init_cache import init_cache as init_cache
from flax_cached_attn.generation.own_loop import prefill as prefill
from flax_cached_attn.generation.own_loop import step as step
from flax_cached_attn.generation.sampling import sample as sample
from flax_cached_attn.generation.scoring import score as score
from flax_cached_attn.linen.attention import CachedAttention as CachedAttention
from flax_cached_attn.linen.dense import Dense as Dense
from flax_cached_attn.linen.drop_in import MultiHeadAttention as MultiHeadAttention
from flax_cached_attn.linen.drop_in import (
    MultiHeadDotProductAttention as MultiHeadDotProductAttention,
)
from flax_cached_attn.linen.drop_in import SelfAttention as SelfAttention
from flax_cached_attn.linen.positions import Positions as Positions
from flax_cached_attn.linen.recurrent import Recurrent as Recurrent
from flax_cached_attn.prefix.store import PrefixCache as PrefixCache
from flax_cached_attn.quantization import quantize as quantize
from flax_cached_attn.rewriting.accelerate import accelerate as accelerate
