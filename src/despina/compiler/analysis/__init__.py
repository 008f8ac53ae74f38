"""What can be known of the tile IR. An analysis changes nothing."""
