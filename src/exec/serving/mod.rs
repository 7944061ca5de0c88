//! Serving a trained model from many threads, which share one copy of its weights.

mod predictor;
mod served;
mod stream;
mod stream_feeds;
mod streamer;
mod workers;

pub use self::predictor::Predictor;
pub use self::stream::Stream;
pub use self::stream_feeds::Steps;
pub use self::streamer::Streamer;
