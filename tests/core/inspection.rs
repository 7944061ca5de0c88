//! Profiles and graph pages.
