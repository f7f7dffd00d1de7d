"""A provider's optional features are visible through any number of wrappers."""

from types import SimpleNamespace

from cueline.providers.capabilities import ProviderWrapper, get_capabilities


class FullFeaturedProvider:
    patience_ms = 9000
    context_tokens = 4096
    voice = "alto"

    async def load(self):
        pass

    async def prime(self, request):
        pass


def test_provider_without_optional_features_has_defaults():
    capabilities = get_capabilities(object())
    assert capabilities.load is None
    assert capabilities.prime is None
    assert capabilities.min_timeout_ms == 0
    assert capabilities.context_tokens is None
    assert capabilities.get_voice() is None


def test_nested_wrappers_expose_capabilities_of_innermost_provider():
    provider = FullFeaturedProvider()
    capabilities = get_capabilities(ProviderWrapper(ProviderWrapper(provider)))
    assert capabilities.provider is provider
    assert capabilities.provider_name == "FullFeaturedProvider"
    assert capabilities.load == provider.load
    assert capabilities.prime == provider.prime
    assert capabilities.min_timeout_ms == 9000
    assert capabilities.context_tokens == 4096


def test_voice_change_is_visible_through_existing_wrapper():
    provider = FullFeaturedProvider()
    wrapper = ProviderWrapper(provider)
    provider.voice = "tenor"
    assert get_capabilities(wrapper).get_voice() == "tenor"


def test_application_provider_with_inner_attribute_is_not_unwrapped():
    provider = SimpleNamespace(inner=FullFeaturedProvider(), context_tokens=512)
    capabilities = get_capabilities(provider)
    assert capabilities.provider is provider
    assert capabilities.context_tokens == 512
