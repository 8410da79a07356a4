//! An optimizer together with made-up parameters, for checking and timing it.

use half::{bf16, f16};

use crate::Result;
use crate::compiler::front::ParamSpec;
use crate::compiler::ir::{DType, mix, noise};
use crate::runtime::device::{Buffer, Device};
use crate::runtime::exec::Options;
use crate::runtime::exec::cpu::fraction;
use crate::runtime::optimizer::Optimizer;
use crate::runtime::optimizer::builder::OptimizerBuilder;
use crate::runtime::optimizer::param::RawParam;

/// Reproducible numbers, spread evenly between `-size` and `size`.
pub fn random(seed: usize, count: usize, size: f32) -> Vec<f32> {
    let key = mix(0x5eed, seed as u32);
    (0..count).map(|n| (2.0 * fraction(noise(key, n as u32)) - 1.0) * size).collect()
}

/// A tensor that may start some elements into its buffer.
struct Shifted {
    buffer: Buffer,
    shift: usize,
}

impl Shifted {
    fn new(device: &Device, dtype: DType, len: usize, shift: usize) -> Result<Self> {
        Ok(Self { buffer: device.zeros(dtype, shift + len)?, shift })
    }

    fn address(&self) -> u64 {
        self.buffer.address() + (self.shift * self.buffer.dtype().size()) as u64
    }

    /// Fills it with the values, over and over.
    fn fill(&mut self, values: &[f32]) -> Result<()> {
        let bytes: Vec<u8> = match self.buffer.dtype() {
            DType::F32 => bytemuck::cast_slice(values).to_vec(),
            DType::BF16 => values.iter().flat_map(|&x| bf16::from_f32(x).to_ne_bytes()).collect(),
            DType::F16 => values.iter().flat_map(|&x| f16::from_f32(x).to_ne_bytes()).collect(),
        };
        let size = self.buffer.dtype().size();
        let (start, end) = (self.shift * size, self.buffer.len() * size);
        (start..end)
            .step_by(bytes.len().max(1))
            .try_for_each(|at| self.buffer.memory.write(at, &bytes[..bytes.len().min(end - at)], 0))
    }

    fn read<T: bytemuck::Pod>(&self) -> Result<Vec<T>> {
        self.buffer.memory.read(self.shift * size_of::<T>(), self.buffer.len() - self.shift)
    }

    fn values(&self) -> Result<Vec<f32>> {
        Ok(match self.buffer.dtype() {
            DType::F32 => self.read()?,
            DType::BF16 => self.read()?.into_iter().map(bf16::to_f32).collect(),
            DType::F16 => self.read()?.into_iter().map(f16::to_f32).collect(),
        })
    }
}

/// An optimizer that owns its parameters and gradients. They start as zeros, and with no gradient.
pub struct SyntheticModel {
    /// The optimizer.
    pub optimizer: Optimizer,
    specs: Vec<ParamSpec>,
    weights: Vec<Shifted>,
    grads: Vec<Shifted>,
    addresses: Vec<RawParam>,
}

impl SyntheticModel {
    /// Builds the optimizer with options that are no part of the public interface.
    pub fn new(mut builder: OptimizerBuilder, options: Options, specs: &[ParamSpec]) -> Result<Self> {
        builder.options = options;
        let optimizer = builder.build(specs)?;
        let make = |dtype: fn(&ParamSpec) -> DType| {
            specs
                .iter()
                .map(|spec| Shifted::new(&optimizer.device, dtype(spec), spec.elements(), 0))
                .collect::<Result<Vec<_>>>()
        };
        let (weights, grads) = (make(|spec| spec.dtype)?, make(|spec| spec.grad)?);
        let addresses = weights.iter().map(|weight| RawParam::new(weight.address(), None)).collect();
        Ok(Self { optimizer, specs: specs.to_vec(), weights, grads, addresses })
    }

    /// How many parameters it has.
    pub fn count(&self) -> usize {
        self.specs.len()
    }

    /// How many elements one has.
    pub fn elements(&self, n: usize) -> usize {
        self.specs[n].elements()
    }

    /// Moves a parameter and its gradient to new memory, these many elements past an aligned address.
    pub fn relocate(&mut self, n: usize, shifts: [usize; 2]) -> Result<()> {
        for (tensor, shift) in [&mut self.weights[n], &mut self.grads[n]].into_iter().zip(shifts) {
            let values = tensor.values()?;
            *tensor = Shifted::new(&self.optimizer.device, tensor.buffer.dtype(), values.len(), shift)?;
            tensor.fill(&values)?;
        }
        let grad = (self.addresses[n].grad != 0).then(|| self.grads[n].address());
        self.addresses[n] = RawParam::new(self.weights[n].address(), grad);
        Ok(())
    }

    /// Sets a parameter. The values are rounded to its type, and repeated if there are too few.
    pub fn set_weights(&mut self, n: usize, values: &[f32]) -> Result<()> {
        self.weights[n].fill(values)
    }

    /// Sets a gradient in the same way, or takes it away.
    pub fn set_grad(&mut self, n: usize, values: Option<&[f32]>) -> Result<()> {
        self.addresses[n].grad = values.map_or(0, |_| self.grads[n].address());
        values.map_or(Ok(()), |values| self.grads[n].fill(values))
    }

    /// Copies every gradient from a synthetic model of the same shapes on the same device.
    pub fn copy_grads(&mut self, other: &Self) -> Result<()> {
        self.grads
            .iter_mut()
            .zip(&other.grads)
            .try_for_each(|(own, other)| own.buffer.memory.copy_from(&other.buffer.memory))
    }

    /// The addresses that a step is given.
    pub fn addresses(&self) -> &[RawParam] {
        &self.addresses
    }

    /// Takes a step.
    pub fn step(&mut self) -> Result<()> {
        // SAFETY: the addresses are those of separate buffers, made for the specs on this device.
        unsafe { self.optimizer.step_raw(&self.addresses, 0) }
    }

    /// A parameter's values.
    pub fn weights(&self, n: usize) -> Result<Vec<f32>> {
        self.weights[n].values()
    }

    /// A gradient's values.
    pub fn grad(&self, n: usize) -> Result<Vec<f32>> {
        self.grads[n].values()
    }

    /// A trained parameter's values at master precision.
    pub fn masters(&self, n: usize) -> Result<Vec<f32>> {
        let (name, weights) = (self.specs[n].label(n), &self.weights[n]);
        match weights.buffer.dtype() {
            DType::F32 => self.optimizer.master_weights::<f32>(&name, &weights.read()?),
            DType::BF16 => self.optimizer.master_weights::<bf16>(&name, &weights.read()?),
            DType::F16 => self.optimizer.master_weights::<f16>(&name, &weights.read()?),
        }
    }

    /// Takes over the weights and the state of a synthetic model of the same shapes.
    pub fn follow(&mut self, other: &Self) -> Result<()> {
        (0..self.count()).try_for_each(|n| self.set_weights(n, &other.weights(n)?))?;
        self.optimizer.restore(&other.optimizer.checkpoint()?)
    }
}
