# The shapes of models on the hub, and with them the sizes of their tokenizers, since a rehearsal downloads nothing.
huggyllama/llama-7b: {model_type: llama, vocab_size: 32000}
openai-community/gpt2: {model_type: gpt2, vocab_size: 50257}
google/gemma-2-2b: {model_type: gemma2, vocab_size: 256000}
meta-llama/Llama-3.1-8B:
  model_type: llama
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  max_position_embeddings: 131072
  rope_parameters: &llama3
    rope_type: llama3
    rope_theta: 500000.0
    factor: 8.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
meta-llama/Llama-3.2-3B:
  model_type: llama
  vocab_size: 128256
  hidden_size: 3072
  intermediate_size: 8192
  num_hidden_layers: 28
  num_attention_heads: 24
  num_key_value_heads: 8
  max_position_embeddings: 131072
  tie_word_embeddings: true
  rope_parameters: {<<: *llama3, factor: 32.0}
state-spaces/mamba-790m-hf: {model_type: mamba, vocab_size: 50280, hidden_size: 1536, num_hidden_layers: 48}
