"""What the families make of config.json, beyond the settings that their tiny models have."""

from meshserve.model.checkpoints.folder import StoredConfig
from meshserve.model.text.families import TEXT_FAMILIES
from tests.tiny_models import FAMILIES


def read_config(name, **changes):
    return TEXT_FAMILIES[name].read_config(StoredConfig(FAMILIES[name] | changes))


def test_a_null_turns_a_soft_cap_off():
    config = read_config("gemma2", attn_logit_softcapping=None, final_logit_softcapping=None)
    assert config.logit_cap is None
    assert {layer.mixer.params.soft_cap for layer in config.layers} == {None}


def test_qwen3_moe_renormalizes_its_routing_weights_only_if_asked():
    assert not read_config("qwen3_moe").layers[1].experts.renormalized
    assert read_config("qwen3_moe", norm_topk_prob=True).layers[1].experts.renormalized
