//! The model's weights and gradients in the memory of the device that runs the step.

use std::marker::PhantomData;

use candle_core::{Tensor, WithDType};

use super::learner::Peak;
use super::model::{Model, WeightSpec};
use super::model_error;
use super::random::{Purpose, Random};
use crate::{Buffer, Checkpoint, Device, Element, Error, ErrorKind, Param, ParamSpec, Result};

/// An element type that both the optimizer and candle know.
pub trait Number: Element + WithDType {}

impl<T: Element + WithDType> Number for T {}

pub struct Weights<T> {
    slots: Vec<WeightSpec>,
    values: Vec<Buffer>,
    gradients: Vec<Buffer>,
    threads: usize,
    element: PhantomData<T>,
}

impl<T: Number> Weights<T> {
    /// The untrained weights for a seed.
    pub fn new(device: &Device, seed: u64) -> Result<Self> {
        let slots = WeightSpec::all();
        let (mut values, mut gradients) = (Vec::new(), Vec::new());
        for (slot, index) in slots.iter().zip(0..) {
            let initial = slot.initial_values(Random::new(seed, Purpose::Weights, index));
            let initial: Vec<T> = initial.into_iter().map(|x| T::from_f64(x.into())).collect();
            values.push(device.upload(&initial)?);
            gradients.push(device.zeros(<T as Element>::DTYPE, slot.elements())?);
        }
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        Ok(Self { slots, values, gradients, threads, element: PhantomData })
    }

    pub fn specs(&self) -> Vec<ParamSpec> {
        let dtype = <T as Element>::DTYPE;
        self.slots.iter().map(|slot| ParamSpec::new(&slot.name, &slot.shape, dtype)).collect()
    }

    /// The model with a copy of the present weights.
    pub fn model(&self) -> Result<Model> {
        let tensors = self
            .values
            .iter()
            .map(|buffer| Tensor::new(buffer.read::<T>()?, &candle_core::Device::Cpu).map_err(model_error));
        Model::new(&self.slots, tensors.collect::<Result<_>>()?, self.threads).map_err(model_error)
    }

    /// Copies the gradients to the device, and pairs them with the weights for a step.
    pub fn with_gradients(&mut self, gradients: &[Tensor]) -> Result<Vec<Param<'_>>> {
        for (buffer, gradient) in self.gradients.iter_mut().zip(gradients) {
            buffer.write(&gradient.to_vec1::<T>().map_err(model_error)?)?;
        }
        let pairs = self.values.iter_mut().zip(&self.gradients);
        Ok(pairs.map(|(value, gradient)| Param::buffers(value, Some(gradient))).collect())
    }

    pub fn peak(&self) -> Result<Peak> {
        let mut peak = Peak { name: String::new(), size: 0.0 };
        for (slot, value) in self.slots.iter().zip(&self.values) {
            let sizes = value.read::<T>()?.into_iter().map(|weight| weight.to_f64().abs());
            // `min` passes over NaN.
            let size = sizes.fold(0.0, |most, size| size.min(f64::INFINITY).max(most));
            if size > peak.size {
                peak = Peak { name: slot.name.clone(), size };
            }
        }
        Ok(peak)
    }

    pub fn store(&self, checkpoint: &mut Checkpoint) -> Result<()> {
        for (slot, value) in self.slots.iter().zip(&self.values) {
            checkpoint.insert(&stored_name(slot), &slot.shape, &value.read::<T>()?)?;
        }
        Ok(())
    }

    pub fn restore(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        for (slot, value) in self.slots.iter().zip(&mut self.values) {
            let (shape, stored) = checkpoint.get::<T>(&stored_name(slot))?;
            if shape != slot.shape {
                let message = format!(
                    "the checkpoint is of another model: {} has the shape {shape:?}, not {:?}",
                    slot.name, slot.shape
                );
                return Err(Error::new(ErrorKind::Checkpoint, message));
            }
            value.write(&stored)?;
        }
        Ok(())
    }
}

fn stored_name(slot: &WeightSpec) -> String {
    format!("model/{}", slot.name)
}
