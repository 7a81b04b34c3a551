"""Who holds which cards. It knows neither of the kubelet's protocols, and reads no pod."""
