"""The Waymo Open Dataset, as v1 TFRecord or v2 Parquet files."""
