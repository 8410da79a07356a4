//! A small Llama-like transformer over bytes, on candle's CPU device.
//!
//! It computes as mixed-precision hardware does. Weights come in, and their gradients go out, as
//! tensors of the recipe's dtype. Each operation accumulates in fp32, and its result is rounded to
//! that dtype, as is the gradient that flows back into it. So fp16 really overflows and underflows.
//!
//! Positions come from ALiBi (Press, Smith and Lewis, 2022), which needs no weights.

use std::collections::HashMap;

use candle_core::{CpuStorage, CustomOp1, D, DType, Device, Layout, Result, Shape, Tensor, Var};
use half::prelude::{HalfFloatSliceExt, HalfFloatVecExt};
use half::{bf16, f16};

use super::random::Random;
use super::shards;

/// The bytes that the model sees at once.
pub const CONTEXT: usize = 64;
/// The width of one attention head.
pub const HEAD_DIM: usize = 16;

const VOCABULARY: usize = 256;
const HEADS: usize = 4;
const WIDTH: usize = HEADS * HEAD_DIM;
const HIDDEN: usize = 192;
const LAYERS: usize = 2;

const TEMPERATURE: f64 = 0.7;

/// One parameter's name and shape. Matrices are stored `[out, in]`.
pub struct WeightSpec {
    pub name: String,
    pub shape: Vec<usize>,
}

impl WeightSpec {
    /// Every parameter of the model, in the order that all lists of weights and gradients follow.
    pub fn all() -> Vec<Self> {
        let layer: [(&str, &[usize]); 10] = [
            ("input_norm.weight", &[WIDTH]),
            ("self_attn.q_proj.weight", &[WIDTH, WIDTH]),
            ("self_attn.k_proj.weight", &[WIDTH, WIDTH]),
            ("self_attn.v_proj.weight", &[WIDTH, WIDTH]),
            ("self_attn.o_proj.weight", &[WIDTH, WIDTH]),
            ("post_attention_norm.weight", &[WIDTH]),
            ("mlp.gate_proj.weight", &[HIDDEN, WIDTH]),
            ("mlp.up_proj.weight", &[HIDDEN, WIDTH]),
            ("mlp.down_proj.weight", &[WIDTH, HIDDEN]),
            ("mlp.down_proj.bias", &[WIDTH]),
        ];
        let slot = |name: &str, shape: &[usize]| Self { name: name.into(), shape: shape.into() };

        let mut slots = vec![slot("embed_tokens.weight", &[VOCABULARY, WIDTH])];
        for index in 0..LAYERS {
            slots.extend(layer.map(|(name, shape)| slot(&format!("layers.{index}.{name}"), shape)));
        }
        slots.push(slot("norm.weight", &[WIDTH]));
        slots.push(slot("lm_head.weight", &[VOCABULARY, WIDTH]));
        slots
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Ones for a norm, zeros for a bias, and otherwise uniform with a deviation of 0.02.
    pub fn initial_values(&self, mut random: Random) -> Vec<f32> {
        if self.name.ends_with("norm.weight") {
            vec![1.0; self.elements()]
        } else if self.name.ends_with("bias") {
            vec![0.0; self.elements()]
        } else {
            (0..self.elements()).map(|_| (random.unit() - 0.5) * 0.02 * 12f32.sqrt()).collect()
        }
    }
}

/// The model at one value of its weights.
pub struct Model {
    dtype: DType,
    /// The weights, widened to fp32.
    variables: Vec<Var>,
    by_name: HashMap<String, Tensor>,
    threads: usize,
}

impl Model {
    /// Takes one flat tensor per slot, all of one dtype.
    pub fn new(slots: &[WeightSpec], weights: Vec<Tensor>, threads: usize) -> Result<Self> {
        let mut model = Self { dtype: DType::F32, variables: Vec::new(), by_name: HashMap::new(), threads };
        for (slot, weight) in slots.iter().zip(weights) {
            model.dtype = weight.dtype();
            let widened = weight.to_dtype(DType::F32)?.reshape(slot.shape.as_slice())?;
            let variable = Var::from_tensor(&widened)?;
            model.by_name.insert(slot.name.clone(), variable.as_tensor().clone());
            model.variables.push(variable);
        }
        Ok(model)
    }

    /// The mean loss over the windows, in nats per byte.
    pub fn loss(&self, windows: &[&[u8]]) -> Result<f64> {
        let sums = shards::map(windows, self.threads, |shard| self.summed_loss(shard)?.to_scalar::<f32>())?;
        Ok(sums.into_iter().map(f64::from).sum::<f64>() / (windows.len() * CONTEXT) as f64)
    }

    /// The mean loss over the windows, and the flat gradients of `scale` times that loss. The
    /// windows are taken `at_once` at a time, and their gradients accumulated in fp32.
    pub fn backward(&self, windows: &[&[u8]], at_once: usize, scale: f64) -> Result<(f64, Vec<Tensor>)> {
        let bytes = (windows.len() * CONTEXT) as f64;
        let mut loss = 0.0;
        let zeros = |variable: &Var| Tensor::zeros(variable.elem_count(), DType::F32, &Device::Cpu);
        let mut totals: Vec<Tensor> = self.variables.iter().map(zeros).collect::<Result<_>>()?;
        for batch in windows.chunks(at_once) {
            let work = |shard: &[&[u8]]| self.shard_backward(shard, scale / bytes);
            for (sum, gradients) in shards::map(batch, self.threads, work)? {
                loss += f64::from(sum);
                for (total, gradient) in totals.iter_mut().zip(&gradients) {
                    *total = total.add(gradient)?;
                }
            }
        }
        let gradients = totals.iter().map(|total| total.to_dtype(self.dtype));
        Ok((loss / bytes, gradients.collect::<Result<_>>()?))
    }

    /// Up to `len` bytes that continue `prompt`; fewer if the model's output is not finite.
    pub fn sample(&self, prompt: &[u8], len: usize, mut random: Random) -> Result<Vec<u8>> {
        let mut text = prompt.to_vec();
        for _ in 0..len {
            let context = &text[text.len().saturating_sub(CONTEXT)..];
            let logits = self.logits(&[context])?.get(context.len() - 1)?;
            let odds: Vec<f32> = softmax(&(logits / TEMPERATURE)?)?.to_vec1()?;
            if odds.iter().any(|odd| odd.is_nan()) {
                break;
            }
            let mut left = random.unit() * odds.iter().sum::<f32>();
            let drawn = odds.iter().position(|odd| {
                left -= odd;
                left < 0.0
            });
            text.extend(drawn.map(|byte| byte as u8));
        }
        Ok(text.split_off(prompt.len()))
    }

    fn shard_backward(&self, windows: &[&[u8]], factor: f64) -> Result<(f32, Vec<Tensor>)> {
        let sum = self.summed_loss(windows)?;
        let found = (&sum * factor)?.backward()?;
        let gradients = self.variables.iter().map(|variable| match found.get(variable) {
            Some(gradient) => gradient.detach().flatten_all(),
            // candle prunes the graph behind a factor of zero.
            None => Tensor::zeros(variable.elem_count(), DType::F32, &Device::Cpu),
        });
        Ok((sum.to_scalar()?, gradients.collect::<Result<_>>()?))
    }

    /// The cross-entropy of every window's next bytes, added up in fp32.
    fn summed_loss(&self, windows: &[&[u8]]) -> Result<Tensor> {
        let inputs: Vec<_> = windows.iter().map(|window| &window[..CONTEXT]).collect();
        let targets: Vec<_> = windows.iter().map(|window| &window[1..]).collect();
        let logits = below_zero(&self.logits(&inputs)?)?;
        let chosen = logits.gather(&indices(&targets)?.unsqueeze(1)?, 1)?;
        (logits.exp()?.sum_keepdim(1)?.log()? - chosen)?.sum_all()
    }

    /// One row of logits for each byte of some equally long sequences.
    fn logits(&self, sequences: &[&[u8]]) -> Result<Tensor> {
        let mut x = self.weight("embed_tokens").index_select(&indices(sequences)?, 0)?;
        let positions = position_bias(x.dim(0)? / sequences.len())?;
        for index in 0..LAYERS {
            let layer = format!("layers.{index}");
            let normed = self.norm(&format!("{layer}.input_norm"), &x)?;
            let attended = self.attention(&format!("{layer}.self_attn"), &normed, &positions)?;
            x = self.round((x + attended)?)?;
            let normed = self.norm(&format!("{layer}.post_attention_norm"), &x)?;
            x = self.round((x + self.mlp(&format!("{layer}.mlp"), &normed)?)?)?;
        }
        self.linear("lm_head", &self.norm("norm", &x)?)
    }

    fn attention(&self, module: &str, x: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let len = positions.dim(D::Minus1)?;
        let heads = |projection: &str| {
            let projected = self.linear(&format!("{module}.{projection}"), x)?;
            projected.reshape(((), len, HEADS, HEAD_DIM))?.transpose(1, 2)?.contiguous()
        };
        let queries = (heads("q_proj")? / (HEAD_DIM as f64).sqrt())?;
        let scores = queries.matmul(&heads("k_proj")?.t()?)?.broadcast_add(positions)?;
        let mixed = softmax(&scores)?.matmul(&heads("v_proj")?)?;
        let joined = self.round(mixed.transpose(1, 2)?.reshape(x.shape())?)?;
        self.linear(&format!("{module}.o_proj"), &joined)
    }

    fn mlp(&self, module: &str, x: &Tensor) -> Result<Tensor> {
        let gate = self.linear(&format!("{module}.gate_proj"), x)?.silu()?;
        let hidden = self.round((gate * self.linear(&format!("{module}.up_proj"), x)?)?)?;
        self.linear(&format!("{module}.down_proj"), &hidden)
    }

    fn norm(&self, module: &str, x: &Tensor) -> Result<Tensor> {
        let rms = (x.sqr()?.mean_keepdim(1)? + 1e-5)?.sqrt()?;
        self.round(x.broadcast_div(&rms)?.broadcast_mul(self.weight(module))?)
    }

    fn linear(&self, module: &str, x: &Tensor) -> Result<Tensor> {
        let product = x.matmul(&self.weight(module).t()?)?;
        self.round(match self.by_name.get(&format!("{module}.bias")) {
            Some(bias) => product.broadcast_add(bias)?,
            None => product,
        })
    }

    fn weight(&self, module: &str) -> &Tensor {
        &self.by_name[&format!("{module}.weight")]
    }

    fn round(&self, x: Tensor) -> Result<Tensor> {
        match self.dtype {
            DType::F32 => Ok(x),
            narrow => x.contiguous()?.apply_op1(Round(narrow)),
        }
    }
}

/// Rounds contiguous fp32 values to a 16-bit dtype, and their gradients too. It equals a cast there
/// and back, but candle casts one element at a time.
struct Round(DType);

impl CustomOp1 for Round {
    fn name(&self) -> &'static str {
        "round"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let values = &storage.as_slice()?[layout.start_offset()..][..layout.shape().elem_count()];
        let rounded = match self.0 {
            DType::F16 => Vec::<f16>::from_f32_slice(values).to_f32_vec(),
            _ => Vec::<bf16>::from_f32_slice(values).to_f32_vec(),
        };
        Ok((CpuStorage::F32(rounded), layout.shape().clone()))
    }

    fn bwd(&self, _input: &Tensor, _output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        gradient.contiguous()?.apply_op1_no_bwd(self).map(Some)
    }
}

/// What each head adds to its attention scores: a penalty for distance, and the causal mask.
fn position_bias(len: usize) -> Result<Tensor> {
    let bias = (0..HEADS * len * len).map(|index| {
        let (head, query, key) = (index / (len * len), index / len % len, index % len);
        match query.checked_sub(key) {
            Some(distance) => -(distance as f32) / (1 << (2 * head)) as f32,
            None => f32::NEG_INFINITY,
        }
    });
    Tensor::from_vec(bias.collect(), (HEADS, len, len), &Device::Cpu)
}

fn indices(sequences: &[&[u8]]) -> Result<Tensor> {
    Tensor::from_iter(sequences.concat().into_iter().map(u32::from), &Device::Cpu)
}

/// Shifts each row so that its exponentials cannot overflow.
fn below_zero(x: &Tensor) -> Result<Tensor> {
    x.broadcast_sub(&x.detach().max_keepdim(D::Minus1)?)
}

fn softmax(x: &Tensor) -> Result<Tensor> {
    let exponentials = below_zero(x)?.exp()?;
    exponentials.broadcast_div(&exponentials.sum_keepdim(D::Minus1)?)
}

#[cfg(test)]
mod tests {
    use super::super::corpus::Corpus;
    use super::super::data::Text;
    use super::super::random::Purpose;
    use super::*;

    fn model(dtype: DType) -> Model {
        let slots = WeightSpec::all();
        let weights = slots.iter().zip(0..).map(|(slot, index)| {
            let values = slot.initial_values(Random::new(0, Purpose::Weights, index));
            Tensor::new(values, &Device::Cpu).unwrap().to_dtype(dtype).unwrap()
        });
        Model::new(&slots, weights.collect(), 1).unwrap()
    }

    fn values(tensor: &Tensor) -> Vec<f32> {
        tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1().unwrap()
    }

    #[test]
    fn a_byte_changes_no_earlier_prediction() {
        let model = model(DType::F32);
        let [a, b] = [b"stir well", b"stir Well"].map(|s| values(&model.logits(&[s]).unwrap()));
        assert_eq!(a[..5 * VOCABULARY], b[..5 * VOCABULARY]);
        assert_ne!(a[8 * VOCABULARY..], b[8 * VOCABULARY..]);
    }

    #[test]
    fn sixteen_bit_gradients_follow_the_fp32_ones() {
        let text = Corpus::new(Text::load(None).unwrap().bytes, CONTEXT).unwrap();
        let windows = text.batch(0, 1, 4);
        let (_, exact) = model(DType::F32).backward(&windows, 4, 1024.0).unwrap();
        for (dtype, tolerance) in [(DType::F16, 0.005), (DType::BF16, 0.04)] {
            let (_, rounded) = model(dtype).backward(&windows, 2, 1024.0).unwrap();
            for ((exact, rounded), slot) in exact.iter().zip(&rounded).zip(WeightSpec::all()) {
                assert_eq!(rounded.dtype(), dtype);
                let (exact, rounded) = (values(exact), values(rounded));
                let size: f32 = exact.iter().map(|x| x * x).sum();
                let error: f32 = exact.iter().zip(rounded).map(|(x, y)| (x - y).powi(2)).sum();
                assert!((error / size).sqrt() < tolerance, "{} in {dtype:?}", slot.name);
            }
        }
    }

    #[test]
    fn the_number_of_threads_changes_no_bit() {
        let text = Corpus::new(Text::load(None).unwrap().bytes, CONTEXT).unwrap();
        let results = [1, 2, 3, 64].map(|threads| {
            let model = Model { threads, ..model(DType::F32) };
            let (loss, found) = model.backward(&text.batch(0, 1, 16), 16, 1.0).unwrap();
            (loss, found.iter().flat_map(values).map(f32::to_bits).collect::<Vec<_>>())
        });
        assert!(results.iter().all(|result| *result == results[0]));
    }

    #[test]
    fn only_fp16_overflows_and_underflows() {
        let text = Corpus::new(Text::load(None).unwrap().bytes, CONTEXT).unwrap();
        let gradients = |dtype, scale| -> Vec<f32> {
            let (_, found) = model(dtype).backward(&text.batch(0, 1, 2), 2, scale).unwrap();
            found.iter().flat_map(values).collect()
        };
        assert!(gradients(DType::F16, 2f64.powi(24)).iter().any(|x| !x.is_finite()));
        assert!(gradients(DType::BF16, 2f64.powi(24)).iter().all(|x| x.is_finite()));
        assert!(gradients(DType::F16, 2f64.powi(-20)).iter().all(|&x| x == 0.0));
        assert!(gradients(DType::BF16, 2f64.powi(-20)).iter().any(|&x| x != 0.0));
    }
}
