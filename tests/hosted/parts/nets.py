from torch import nn


def net(width):
    layers = nn.Linear(6, width, bias=False), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 3)
    return nn.Sequential(*layers).double()
