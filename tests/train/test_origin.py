import pytest

from megatrain.config import ModelConfig, load_config
from megatrain.errors import UserError
from megatrain.train.origin import adopt_shape


def adopted(source, *keys):
    said, given = [], {key.partition("=")[0] for key in keys}
    return adopt_shape(load_config(["train.init_from=there", *keys]), source, given, said.append), said


def test_settings_are_checked_against_the_sources_shape():
    source = ModelConfig(max_position_embeddings=32768, index_topk=8)
    assert adopted(source, "data.seq_len=8192", "train.indexer_stage=warmup")[0].model == source
    with pytest.raises(UserError, match="max_position_embeddings=32768"):
        adopted(source, "data.seq_len=40000")


def test_new_heads_may_be_parallel_but_a_trained_chain_stays_one():
    keys = "model.mtp_style=parallel", "model.num_nextn_predict_layers=2"
    assert adopted(ModelConfig(num_nextn_predict_layers=0), *keys)[0].model.mtp_style == "parallel"
    assert adopted(ModelConfig(), *keys)[1] == ["model.mtp_style is chain, as in train.init_from, and not parallel"]


def test_a_dense_model_can_gain_an_indexer_but_not_another_width():
    config, said = adopted(
        ModelConfig(hidden_size=64), "model.index_topk=4", "model.index_n_heads=2", "model.hidden_size=32"
    )
    assert (config.model.index_topk, config.model.index_n_heads, config.model.hidden_size) == (4, 2, 64)
    assert said == ["model.hidden_size is 64, as in train.init_from, and not 32"]
