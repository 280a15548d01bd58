"""Convert SmolLM2-Instruct (safetensors, bfloat16) to an F16 GGUF file.

Usage: make_gguf.py REPOSITORY OUTPUT_PATH
"""

# /// script
# requires-python = ">=3.14"
# dependencies = ["gguf", "huggingface-hub", "numpy", "safetensors"]
# ///

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download

type JsonObject = dict[str, Any]


def download_file(repository: str, filename: str) -> bytes:
    return Path(hf_hub_download(repository, filename)).read_bytes()


def add_hyperparameters(writer: gguf.GGUFWriter, config: JsonObject) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: JsonObject, chat_template: str) -> None:
    token_ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(token_ids, key=token_ids.get)
    special_tokens = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special_tokens else gguf.TokenType.NORMAL for token in tokens]
    )
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template)


def add_tensors(writer: gguf.GGUFWriter, config: JsonObject, weights: bytes) -> None:
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_counts = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in sorted(safetensors.deserialize(weights)):
        if tensor["dtype"] != "BF16":
            sys.exit(f"Tensor {name} has dtype {tensor['dtype']}; expected BF16.")
        # A bfloat16 is the upper 16 bits of a float32.
        bits = np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16
        values = bits.view("<f4").reshape(tensor["shape"])
        if head_count := head_counts.get(name.split(".")[-2]):
            # llama.cpp applies RoPE to adjacent rows, so interleave the two halves of each head.
            values = values[np.arange(len(values)).reshape(head_count, 2, -1).transpose(0, 2, 1).ravel()]
        gguf_name = name_map.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(gguf_name, values.astype("<f2") if values.ndim == 2 else values)


def convert_model(repository: str, output_path: str) -> None:
    config, tokenizer, tokenizer_config = (
        json.loads(download_file(repository, f"{name}.json"))
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    writer = gguf.GGUFWriter(output_path, "llama")
    add_hyperparameters(writer, config)
    add_tokenizer(writer, tokenizer, tokenizer_config["chat_template"])
    add_tensors(writer, config, download_file(repository, "model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert_model(*sys.argv[1:])
