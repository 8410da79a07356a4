//! The models that steps are timed on.

use crate::compiler::front::ParamSpec;
use crate::compiler::ir::DType;

/// Rows in one attention head of every workload.
pub const HEAD_DIM: usize = 64;

/// The shapes of a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Workload {
    /// GPT-2: 124M elements on a GPU, and a narrower 32M in 76 tensors on the CPU
    Gpt2,
    /// 400 adapters of 4K to 16K elements
    Lora,
    /// A Llama of 1.1B elements
    Llama,
    /// A Llama of 0.1M elements, for trying the command
    Tiny,
}

impl Workload {
    /// Its parameters.
    pub fn specs(self, dtype: DType, on_gpu: bool) -> Vec<ParamSpec> {
        let mut specs = Vec::new();
        let mut add = |name: String, shape: &[usize]| specs.push(ParamSpec::new(name, shape, dtype));
        match self {
            Self::Gpt2 => {
                let (layers, d) = if on_gpu { (12, 768) } else { (6, 400) };
                add("wte.weight".into(), &[50257, d]);
                add("wpe.weight".into(), &[1024, d]);
                let parts: [(&str, &[usize]); 6] = [
                    ("ln_1", &[d]),
                    ("attn.c_attn", &[d, 3 * d]),
                    ("attn.c_proj", &[d, d]),
                    ("ln_2", &[d]),
                    ("mlp.c_fc", &[d, 4 * d]),
                    ("mlp.c_proj", &[4 * d, d]),
                ];
                let layers =
                    (0..layers).flat_map(|layer| parts.map(|(part, shape)| (format!("h.{layer}.{part}"), shape)));
                for (name, shape) in layers.chain([("ln_f".to_owned(), parts[0].1)]) {
                    add(format!("{name}.weight"), shape);
                    add(format!("{name}.bias"), &shape[shape.len() - 1..]);
                }
            }
            Self::Lora => {
                for (n, rank) in [4, 8, 12, 16].into_iter().cycle().take(200).enumerate() {
                    add(format!("layers.{n}.lora_A.weight"), &[rank, 1024]);
                    add(format!("layers.{n}.lora_B.weight"), &[1024, rank]);
                }
            }
            Self::Llama | Self::Tiny => {
                let (layers, d, kv, hidden, vocabulary) =
                    if self == Self::Llama { (22, 2048, 256, 5632, 32000) } else { (2, 64, 64, 128, 256) };
                add("embed_tokens.weight".into(), &[vocabulary, d]);
                let parts: [(&str, &[usize]); 9] = [
                    ("input_layernorm", &[d]),
                    ("self_attn.q_proj", &[d, d]),
                    ("self_attn.k_proj", &[kv, d]),
                    ("self_attn.v_proj", &[kv, d]),
                    ("self_attn.o_proj", &[d, d]),
                    ("post_attention_layernorm", &[d]),
                    ("mlp.gate_proj", &[hidden, d]),
                    ("mlp.up_proj", &[hidden, d]),
                    ("mlp.down_proj", &[d, hidden]),
                ];
                (0..layers).for_each(|layer| {
                    parts.iter().for_each(|(part, shape)| add(format!("layers.{layer}.{part}.weight"), shape))
                });
                add("norm.weight".into(), &[d]);
                add("lm_head.weight".into(), &[vocabulary, d]);
            }
        }
        specs
    }
}
