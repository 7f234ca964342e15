//! The GEMM behind the stand-in for cuBLASLt: D = alpha · scale_a · scale_b · op(A) · op(B) + beta · C + bias.
//!
//! It keeps cuBLASLt's documented rules. It sums float32 in f64, and other types as the GPU's tensor cores do.

use anyhow::{Context, Result, bail, ensure};

use super::block_scales::{BlackwellOperand, HOPPER_BLOCK, ScaleMode, Scales};
use crate::global_memory::GlobalMemory;
use crate::minifloat::{E2M1, E5M2, F32, Format, Rounding};
use crate::spec::GpuSpec;
use crate::tensor_core::{KVector, M, MAX_K, Operand, TensorCore};

/// How many FP8 products are summed before they join a total in f32. NVIDIA does not say; this is CUTLASS's default.
const PROMOTION_INTERVAL: usize = 128;

/// A `cublasLtMatrixLayout_t`, which is column-major.
#[derive(Clone, Copy)]
pub struct MatrixLayout {
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    /// The elements from one column to the next.
    pub leading_dimension: usize,
}

/// A `cublasLtMatmulDesc_t`.
#[derive(Clone, Copy, Default)]
pub struct MatmulDescriptor {
    pub is_a_transposed: bool,
    pub is_b_transposed: bool,
    pub has_bias_epilogue: bool,
    pub bias_address: Option<u64>,
    pub a_scale_address: Option<u64>,
    pub b_scale_address: Option<u64>,
    pub a_scale_mode: ScaleMode,
    pub b_scale_mode: ScaleMode,
    pub has_fast_accumulation: bool,
    /// Whether alpha and beta are passed as addresses on the GPU.
    pub has_factors_on_device: bool,
}

/// All that decides whether cuBLASLt has a kernel for a GEMM.
#[derive(Clone, Copy)]
pub struct Matmul {
    pub descriptor: MatmulDescriptor,
    pub a: MatrixLayout,
    pub b: MatrixLayout,
    pub c: MatrixLayout,
    pub d: MatrixLayout,
}

/// Alpha or beta.
#[derive(Clone, Copy)]
pub enum Factor {
    Value(f32),
    At(u64),
}

impl Factor {
    fn read(self, global: &mut GlobalMemory) -> Result<f64> {
        match self {
            Self::Value(value) => Ok(value.into()),
            Self::At(address) => Ok(MatrixLayout::vector(F32, 1).read_values(global, address)?[0]),
        }
    }
}

/// The values and the addresses of one call.
#[derive(Clone, Copy)]
pub struct MatmulArguments {
    pub alpha: Factor,
    pub beta: Factor,
    pub a_address: u64,
    pub b_address: u64,
    pub c_address: u64,
    pub d_address: u64,
}

/// Which of the sums that leave the tensor cores.
struct PartialSum {
    row: usize,
    column: usize,
    first_k: usize,
}

impl MatrixLayout {
    fn vector(format: Format, length: usize) -> Self {
        Self { format, rows: length, columns: 1, leading_dimension: length }
    }

    /// The rows and the columns of op(X).
    fn shape(&self, is_transposed: bool) -> (usize, usize) {
        if is_transposed { (self.columns, self.rows) } else { (self.rows, self.columns) }
    }

    fn column_stride_bytes(&self) -> u64 {
        self.leading_dimension as u64 * u64::from(self.format.bits) / 8
    }

    /// The codes of each column.
    fn read_columns(&self, global: &mut GlobalMemory, address: u64) -> Result<Vec<Vec<u32>>> {
        let mut bytes = vec![0; self.rows * self.format.bits as usize / 8];
        let mut columns = Vec::new();
        for column in 0..self.columns as u64 {
            global.read(address + column * self.column_stride_bytes(), &mut bytes)?;
            columns.push(self.format.unpack(&bytes));
        }
        Ok(columns)
    }

    /// The codes of each row.
    fn read_rows(&self, global: &mut GlobalMemory, address: u64) -> Result<Vec<Vec<u32>>> {
        let columns = self.read_columns(global, address)?;
        Ok((0..self.rows).map(|row| columns.iter().map(|column| column[row]).collect()).collect())
    }

    /// The values, one column after another.
    fn read_values(&self, global: &mut GlobalMemory, address: u64) -> Result<Vec<f64>> {
        let codes = self.read_columns(global, address)?.concat();
        Ok(codes.into_iter().map(|code| self.format.decode(code.into())).collect())
    }
}

impl Matmul {
    pub fn check_supported(&self, spec: GpuSpec) -> Result<()> {
        let Self { descriptor, a, b, c, d } = self;
        let (m, k) = a.shape(descriptor.is_a_transposed);
        let (b_k, n) = b.shape(descriptor.is_b_transposed);
        let is_m_by_n = |layout: &MatrixLayout| layout.rows == m && layout.columns == n;
        ensure!(k == b_k && is_m_by_n(c) && is_m_by_n(d), "the sizes do not fit");
        ensure!(c.format == d.format, "C and D have different types");

        if a.format.bits > 8 || b.format.bits > 8 {
            ensure!(a.format == b.format && [a.format, F32].contains(&d.format), "no kernel has these types");
            return Ok(());
        }
        ensure!(spec.capability >= 89, "FP8 needs sm_89");
        ensure!(descriptor.is_a_transposed && !descriptor.is_b_transposed, "FP8 needs A transposed and B not");
        ensure!(a.format != E5M2 || b.format != E5M2, "there is no E5M2 x E5M2 kernel");
        ensure!(
            [a, b, d].iter().all(|layout| layout.column_stride_bytes().is_multiple_of(16)),
            "a column is misaligned"
        );
        ensure!(self.scale_addresses().all(|address| address.is_multiple_of(16)), "a scale is misaligned");
        ensure!(d.format != F32 || descriptor.bias_address.is_none(), "an f32 result takes its bias in bf16");
        self.check_scale_modes(spec)
    }

    fn check_scale_modes(&self, spec: GpuSpec) -> Result<()> {
        use ScaleMode::{Block128x128F32, Scalar, Vec16E4M3, Vec32E8M0, Vec128F32};
        let modes = [self.descriptor.a_scale_mode, self.descriptor.b_scale_mode];
        let needs_fp4 = modes[0] == Vec16E4M3;
        ensure!([self.a, self.b].iter().all(|input| (input.format == E2M1) == needs_fp4), "FP4 goes with E4M3 scales");
        match modes {
            [Scalar, Scalar] => return Ok(()),
            [Vec16E4M3, Vec16E4M3] | [Vec32E8M0, Vec32E8M0] => ensure!(spec.capability >= 100, "it needs Blackwell"),
            [Vec128F32, Vec128F32 | Block128x128F32] | [Block128x128F32, Vec128F32] => {
                ensure!(spec.capability == 90, "it needs Hopper");
                ensure!(self.d.rows.is_multiple_of(4) && self.d.columns.is_multiple_of(4), "m or n is ragged");
            }
            _ => bail!("no kernel has these scale modes"),
        }
        ensure!(!self.descriptor.has_fast_accumulation, "block scales have no fast accumulation");
        Ok(())
    }

    fn scale_addresses(&self) -> impl Iterator<Item = u64> {
        self.descriptor.a_scale_address.into_iter().chain(self.descriptor.b_scale_address)
    }

    pub fn run(&self, spec: GpuSpec, global: &mut GlobalMemory, arguments: MatmulArguments) -> Result<()> {
        let Self { descriptor, a, b, c, d } = self;
        let MatmulArguments { alpha, beta, a_address, b_address, c_address, d_address } = arguments;

        let alpha = alpha.read(global)?;
        let beta = beta.read(global)?;
        let mut bias = vec![0.0; d.rows];
        if let Some(address) = descriptor.bias_address {
            let values = MatrixLayout::vector(d.format, d.rows).read_values(global, address)?;
            if descriptor.has_bias_epilogue {
                bias = values;
            }
        }
        let a_rows = if descriptor.is_a_transposed {
            a.read_columns(global, a_address)?
        } else {
            a.read_rows(global, a_address)?
        };
        let b_columns = if descriptor.is_b_transposed {
            b.read_rows(global, b_address)?
        } else {
            b.read_columns(global, b_address)?
        };
        // With a beta of zero, C need not be initialised.
        let c_values = if beta == 0.0 { None } else { Some(c.read_values(global, c_address)?) };

        let product_columns = self.scaled_product(spec, global, &a_rows, &b_columns)?;

        for (column, products) in product_columns.into_iter().enumerate() {
            let mut bytes = Vec::new();
            for (row, product) in products.into_iter().enumerate() {
                let c_term = c_values.as_ref().map_or(0.0, |values| beta * values[column * d.rows + row]);
                let value = alpha * product + (c_term + bias[row]);
                let code = d.format.encode(value, Rounding::NearestEven);
                bytes.extend_from_slice(&code.to_le_bytes()[..d.format.bytes()]);
            }
            global.write(d_address + column as u64 * d.column_stride_bytes(), &bytes)?;
        }
        Ok(())
    }

    /// The columns of op(A) · op(B), with the operands' scales.
    fn scaled_product(
        &self,
        spec: GpuSpec,
        global: &mut GlobalMemory,
        a_rows: &[Vec<u32>],
        b_columns: &[Vec<u32>],
    ) -> Result<Vec<Vec<f64>>> {
        let descriptor = self.descriptor;
        if descriptor.a_scale_mode == ScaleMode::Scalar {
            let mut scale = 1.0;
            for address in self.scale_addresses() {
                scale *= Factor::At(address).read(global)?;
            }
            return Ok(match self.a.format {
                F32 | E2M1 => self.multiply_in_f64(a_rows, b_columns),
                _ => self.multiply_on_tensor_cores(spec, a_rows, b_columns, |_| scale),
            });
        }

        let scales = |mode, address: Option<u64>, lines| {
            address.context("block scales need an address").map(|address| Scales {
                mode,
                address,
                lines,
                k: self.a.rows,
            })
        };
        let a_scales = scales(descriptor.a_scale_mode, descriptor.a_scale_address, a_rows.len())?;
        let b_scales = scales(descriptor.b_scale_mode, descriptor.b_scale_address, b_columns.len())?;
        if let ScaleMode::Vec16E4M3 | ScaleMode::Vec32E8M0 = a_scales.mode {
            let a = BlackwellOperand::new(global, self.a.format, a_rows, a_scales)?;
            return Ok(a.times(&BlackwellOperand::new(global, self.b.format, b_columns, b_scales)?));
        }
        let a_scales = a_scales.read_floats(global)?;
        let b_scales = b_scales.read_floats(global)?;
        Ok(self.multiply_on_tensor_cores(spec, a_rows, b_columns, |PartialSum { row, column, first_k }| {
            a_scales[row][first_k / HOPPER_BLOCK] * b_scales[column][first_k / HOPPER_BLOCK]
        }))
    }

    /// The columns of op(A) · op(B), for operands that tensor cores do not take.
    fn multiply_in_f64(&self, a_rows: &[Vec<u32>], b_columns: &[Vec<u32>]) -> Vec<Vec<f64>> {
        let value = |code: &u32| self.a.format.decode((*code).into());
        let dot = |row: &[u32], column: &[u32]| row.iter().zip(column).map(|(a, b)| value(a) * value(b)).sum();
        b_columns.iter().map(|column| a_rows.iter().map(|row| dot(row, column)).collect()).collect()
    }

    /// The columns of op(A) · op(B). Each partial sum is multiplied by its `scale` as it is promoted.
    fn multiply_on_tensor_cores(
        &self,
        spec: GpuSpec,
        a_rows: &[Vec<u32>],
        b_columns: &[Vec<u32>],
        scale: impl Fn(PartialSum) -> f64,
    ) -> Vec<Vec<f64>> {
        let tensor_core = match spec.capability {
            90 => TensorCore::for_wgmma(self.a.format),
            capability => TensorCore::for_mma(capability, self.a.format),
        };
        let (m, k) = self.a.shape(self.descriptor.is_a_transposed);
        let n = b_columns.len();
        let needs_promotion = self.a.format.bits == 8 && !self.descriptor.has_fast_accumulation;
        let interval = if needs_promotion { PROMOTION_INTERVAL } else { k.max(1) };

        let mut totals = vec![vec![0.0; m]; n];
        for first_row in (0..m).step_by(M) {
            for interval_start in (0..k).step_by(interval) {
                let mut accumulators = vec![[0.0; M]; n];
                for first_k in (interval_start..k.min(interval_start + interval)).step_by(MAX_K) {
                    let a_tile = k_tile(&a_rows[first_row..], M, first_k);
                    let b_tile = k_tile(b_columns, n, first_k);
                    let a = Operand { format: self.a.format, vectors: &a_tile };
                    let b = Operand { format: self.b.format, vectors: &b_tile };
                    tensor_core.multiply_accumulate(a, b, MAX_K, &mut accumulators);
                }
                for (column, accumulator) in accumulators.into_iter().enumerate() {
                    for (row, sum) in (first_row..m).zip(accumulator) {
                        totals[column][row] +=
                            f64::from(sum) * scale(PartialSum { row, column, first_k: interval_start });
                    }
                }
            }
        }
        totals
    }
}

/// One instruction's worth of k from each of the first `count` vectors, padded with zeros in both directions.
fn k_tile(vectors: &[Vec<u32>], count: usize, first_k: usize) -> Vec<KVector> {
    let mut tile = vec![[0; MAX_K]; count];
    for (tile_vector, vector) in tile.iter_mut().zip(vectors) {
        for (tile_code, &code) in tile_vector.iter_mut().zip(&vector[first_k..]) {
            *tile_code = code as u16;
        }
    }
    tile
}
