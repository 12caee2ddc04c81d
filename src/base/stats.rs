//! Statistics of samples.

/// The percentile by the nearest-rank method. `None` if there is no sample.
pub fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> Option<f64> {
    let mut samples = Vec::from_iter(samples);
    let rank = (samples.len() * percent).div_ceil(100).checked_sub(1)?;
    Some(*samples.select_nth_unstable_by(rank, f64::total_cmp).1)
}
