//! Tensors and their sequence levels.

use rillgraph::{Complex32, DType, Element, Tensor, bf16, f16};

use crate::support::{floats, ragged, vector};

#[test]
fn every_dtype_holds_its_elements() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(name: &str, data: [T; 2]) {
        let tensor = Tensor::new([2, 1], data).unwrap();
        assert_eq!((tensor.dtype(), tensor.dtype().to_string()), (name.parse().unwrap(), name.to_owned()));
        assert_eq!(tensor.as_slice::<T>().unwrap(), data);
        assert_eq!(Tensor::from_bytes(T::DTYPE, [2, 1], tensor.as_bytes()).unwrap(), tensor);
        assert_eq!(Tensor::new([0], [data[0]; 0]).unwrap().as_slice::<T>().unwrap(), []);
    }
    check("bool", [true, false]);
    check("i8", [i8::MIN, 1]);
    check("i16", [i16::MIN, 1]);
    check("i32", [i32::MIN, 1]);
    check("i64", [i64::MIN, 1]);
    check("u8", [u8::MAX, 1]);
    check("u16", [u16::MAX, 1]);
    check("u32", [u32::MAX, 1]);
    check("u64", [u64::MAX, 1]);
    check("f16", [f16::MAX, f16::ONE]);
    check("bf16", [bf16::MAX, bf16::ONE]);
    check("f32", [f32::MAX, 1.0]);
    check("f64", [f64::MAX, 1.0]);
    check("complex64", [Complex32::I, Complex32::ONE]);
}

#[test]
fn casts_follow_rust() {
    let x = vector([-1.9, 0.0, 300.5, f32::NAN]);
    assert_eq!(x.cast(DType::U8).unwrap().as_slice::<u8>().unwrap(), [0, 0, 255, 0]);
    assert_eq!(x.cast(DType::I16).unwrap().cast(DType::U8).unwrap().as_slice::<u8>().unwrap(), [255, 0, 44, 0]);
    assert_eq!(x.cast(DType::Bool).unwrap().as_slice::<bool>().unwrap(), [true, false, true, true]);
}

#[test]
fn levels_come_from_lengths_offsets_or_lists() {
    let words = ragged(0, &[2, 0, 3, 1], 2);
    let sentences = words.clone().with_lengths([1, 0, 3]).unwrap();
    assert_eq!(sentences, words.clone().with_offsets([0, 1, 1, 4]).unwrap());
    let documents = sentences.with_lengths([2, 1]).unwrap();
    assert_eq!(documents.lengths(), [vec![2, 1], vec![1, 0, 3], vec![2, 0, 3, 1]]);
    assert_eq!(documents.sequences()[1].offsets(), [vec![0, 3], vec![0, 0, 3, 4]]);
    for tensor in [words, documents] {
        assert_eq!(Tensor::from_sequences(tensor.sequences()).unwrap(), tensor);
    }
}

#[test]
fn ndarray_converts_both_ways_in_logical_order() {
    let array = ndarray::array![[1f32, 2.0, 3.0], [4.0, 5.0, 6.0]];
    assert_eq!(Tensor::from(&array).as_ndarray::<f32>().unwrap(), array.view().into_dyn());
    assert_eq!(Tensor::from(array.t()), floats([3, 2], [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]));
    let batch = Tensor::from_sequences([array.view(), array.slice(ndarray::s![..1, ..])].map(Tensor::from)).unwrap();
    assert_eq!((batch.shape(), batch.lengths()), (&[3, 3][..], vec![vec![2, 1]]));
}
