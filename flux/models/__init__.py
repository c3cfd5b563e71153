"""Published architectures, their pretrained weights, and text generation."""

from flux.models.bert import BERT
from flux.models.generation import generate
from flux.models.gpt2 import GPT2
from flux.models.language import LanguageModel
from flux.models.llama import Llama
from flux.models.loading import pretrained
from flux.models.resnet import ResNet
from flux.models.vit import ViT

__all__ = ["BERT", "GPT2", "LanguageModel", "Llama", "ResNet", "ViT", "generate", "pretrained"]
