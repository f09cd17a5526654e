"""An application that knows nothing of ramal. Its one argument is a connection string."""

import sys

from sqlalchemy import Column, ForeignKey, Integer, Numeric, Text, create_engine
from sqlalchemy.orm import Session, declarative_base, joinedload, relationship

Base = declarative_base()


class Customer(Base):
    __tablename__ = "customer"
    id = Column(Integer, primary_key=True)
    name = Column(Text)
    orders = relationship("Order", cascade="all, delete-orphan")


class Order(Base):
    __tablename__ = "orders"
    id = Column(Integer, primary_key=True)
    customer_id = Column(ForeignKey("customer.id"))
    status = Column(Text)
    total = Column(Numeric)


with Session(create_engine(sys.argv[1])) as session:
    ada = session.query(Customer).options(joinedload(Customer.orders)).filter_by(name="Ada").one()
    for order in list(ada.orders):
        if order.status == "draft":
            ada.orders.remove(order)
        else:
            order.total -= 10
    session.commit()

    ada.orders.append(Order(status="mistake", total=0))
    session.flush()
    session.rollback()

    session.add(Customer(name="Cy", orders=[Order(status="open", total=5)]))
    session.commit()
    print(sum(order.total for order in session.query(Order)))
