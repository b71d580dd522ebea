"""Tiny models, each trained through a third-party library's public API, as its manual shows.

None knows of nanguard. Each takes the features of a data set, and returns its weights.
"""

import tempfile

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SAMPLES, FEATURES, BATCH = 64, 16, 8


def loader_of(features):
    labels = torch.arange(SAMPLES) % 2
    return DataLoader(TensorDataset(torch.tensor(features), labels), BATCH, shuffle=True)


def classifier(outputs=2):
    layers = nn.Linear(FEATURES, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(8, outputs))


def skorch(features):
    from skorch import NeuralNetClassifier

    net = NeuralNetClassifier(
        classifier(),
        criterion=nn.CrossEntropyLoss,
        max_epochs=2,
        batch_size=BATCH,
        iterator_train__shuffle=True,
        train_split=None,
    )
    return net.fit(features, np.arange(SAMPLES) % 2).module_.state_dict()


def ignite(features):
    from ignite.engine import create_supervised_trainer

    model = classifier()
    optimizer = torch.optim.Adam(model.parameters())
    trainer = create_supervised_trainer(
        model, optimizer, nn.CrossEntropyLoss(), gradient_accumulation_steps=2
    )
    trainer.run(loader_of(features), max_epochs=2)
    return model.state_dict()


def metric_learning(features):
    from pytorch_metric_learning import losses

    model = classifier(4)
    criterion = losses.ArcFaceLoss(num_classes=2, embedding_size=4)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (model, criterion)]
    for x, labels in loader_of(features):
        for optimizer in optimizers:
            optimizer.zero_grad()
        criterion(model(x), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model.state_dict() | criterion.state_dict()


def diffusers(features):
    from accelerate import Accelerator
    from diffusers import DDPMScheduler, UNet2DModel
    from diffusers.training_utils import EMAModel

    model = UNet2DModel(
        sample_size=4,
        in_channels=1,
        out_channels=1,
        layers_per_block=1,
        block_out_channels=(8,),
        norm_num_groups=4,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    schedule, average, accelerator = DDPMScheduler(50), EMAModel(model.parameters()), Accelerator()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), loader_of(features.reshape(-1, 1, 4, 4))
    )
    for images, _ in loader:
        noise, times = torch.randn_like(images), torch.randint(50, (len(images),))
        predicted = model(schedule.add_noise(images, noise, times), times).sample
        accelerator.backward(nn.functional.mse_loss(predicted, noise))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(model.parameters())
    return model.state_dict() | dict(enumerate(average.shadow_params))


def peft(features):
    from datasets import Dataset
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = BertConfig(vocab_size=20, num_hidden_layers=1, num_labels=1, **sizes)
    model = get_peft_model(BertForSequenceClassification(config), LoraConfig(task_type="SEQ_CLS"))
    columns = {"input_ids": torch.randint(20, (SAMPLES, 5)).tolist(), "label": features.mean(1)}
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder, num_train_epochs=1, per_device_train_batch_size=BATCH, save_strategy="no"
        )
        Trainer(model, settings, train_dataset=Dataset.from_dict(columns)).train()
    return model.state_dict()


def geometric(features):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.nn import GCN, global_mean_pool

    ring = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 0]])
    graphs = [Data(torch.tensor(each).view(4, 4), ring, y=torch.ones(1)) for each in features]
    model = GCN(4, 8, num_layers=2, out_channels=1)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in GraphLoader(graphs, BATCH, shuffle=True):
        optimizer.zero_grad()
        pooled = global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
        nn.functional.mse_loss(pooled.squeeze(1), batch.y).backward()
        optimizer.step()
    return model.state_dict()


def gpytorch(features):
    import gpytorch as gp

    class Model(gp.models.ApproximateGP):
        def __init__(self):
            values = gp.variational.CholeskyVariationalDistribution(4)
            super().__init__(gp.variational.VariationalStrategy(self, torch.randn(4, 1), values))
            self.mean, self.kernel = gp.means.ConstantMean(), gp.kernels.RBFKernel()

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    model = Model()
    bound = gp.mlls.VariationalELBO(gp.likelihoods.GaussianLikelihood(), model, num_data=SAMPLES)
    optimizer = torch.optim.Adam(bound.parameters(), 0.01)
    for measured, _ in loader_of(features):
        optimizer.zero_grad()
        (-bound(model(torch.randn(BATCH, 1)), measured.mean(1))).backward()
        optimizer.step()
    return dict(bound.named_parameters())


def pyro(features):
    import pyro as ppl
    from pyro import distributions, infer, optim

    def model(x):
        mean = ppl.sample("mean", distributions.Normal(torch.zeros(FEATURES), 1).to_event(1))
        with ppl.plate("rows", len(x)):
            ppl.sample("x", distributions.Normal(mean, 1).to_event(1), obs=x)

    ppl.clear_param_store()
    with ppl.validation_enabled(False):
        guide = infer.autoguide.AutoNormal(model)
        svi = infer.SVI(model, guide, optim.Adam({"lr": 0.01}), infer.Trace_ELBO())
        for x, _ in loader_of(features):
            svi.step(x)
    return guide.state_dict()


def stable_baselines(features):
    import gymnasium
    from stable_baselines3 import DQN

    class Replay(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-9, 9, (2,))
        action_space = gymnasium.spaces.Discrete(2)
        rewards = iter(features.mean(1))

        def reset(self, *, seed=None, options=None):
            return np.zeros(2, np.float32), {}

        def step(self, action):
            return np.full(2, action, np.float32), next(self.rewards, 0.0), False, False, {}

    agent = DQN("MlpPolicy", Replay(), learning_starts=SAMPLES, batch_size=BATCH, seed=0)
    return agent.learn(3 * SAMPLES).policy.state_dict()


def numpyro(features):
    import jax
    import numpyro as ppl
    import optax
    from numpyro import distributions, infer

    def model(x):
        weights = ppl.param("weights", np.ones(FEATURES, np.float32))
        with ppl.plate("rows", len(x)):
            ppl.sample("y", distributions.Normal(x @ weights, validate_args=False), obs=0 * x[:, 0])

    svi = infer.SVI(model, lambda x: None, optax.adam(0.01), infer.Trace_ELBO())
    state, update = svi.init(jax.random.key(0), features[:BATCH]), jax.jit(svi.update)
    for start in range(0, SAMPLES, BATCH):
        state, _ = update(state, features[start : start + BATCH])
    return svi.get_params(state)
