//! Conversions between the assumptions of a program and their schema.

use super::convert::{Reader, Saved, Writer};
use super::schema::{self, Float};
use crate::error::{Result, error};
use crate::ir::{Applies, Assumption, Dim, Formula, Operator, Token};

impl Saved for Assumption {
    type Schema = schema::Assumption;

    fn save(&self, cx: &mut Writer<'_>) -> schema::Assumption {
        let applies = match &self.applies {
            Applies::Always => schema::Applies::Always,
            Applies::IfComputed(name) => schema::Applies::IfComputed(name.clone()),
            Applies::IfFetched(name) => schema::Applies::IfFetched(name.clone()),
        };
        let condition = self.condition.tokens().to_vec().save(cx);
        schema::Assumption { condition, message: self.message.clone(), applies }
    }

    fn load(saved: &schema::Assumption, cx: &Reader<'_>) -> Result<Self> {
        let applies = match &saved.applies {
            schema::Applies::Always => Applies::Always,
            schema::Applies::IfComputed(name) => Applies::IfComputed(name.clone()),
            schema::Applies::IfFetched(name) => Applies::IfFetched(name.clone()),
        };
        let condition = Formula::new(Vec::load(&saved.condition, cx)?);
        let condition = condition.ok_or_else(|| error!(Format, "a condition is no formula over symbols"))?;
        Ok(Assumption { condition, message: saved.message.clone(), applies })
    }
}

impl Saved for Token {
    type Schema = schema::Token;

    fn save(&self, cx: &mut Writer<'_>) -> schema::Token {
        match self {
            Token::Number(number) => schema::Token::Number(Float(*number)),
            Token::Size(size) => schema::Token::Size(size.save(cx)),
            Token::Input(name) => schema::Token::Input(name.clone()),
            Token::Apply(operator) => schema::Token::Apply(operator.name().to_owned()),
        }
    }

    fn load(saved: &schema::Token, cx: &Reader<'_>) -> Result<Self> {
        Ok(match saved {
            schema::Token::Number(Float(number)) => Token::Number(*number),
            schema::Token::Size(size) => Token::Size(Dim::load(size, cx)?),
            schema::Token::Input(name) => Token::Input(name.clone()),
            schema::Token::Apply(name) => {
                Token::Apply(Operator::named(name).ok_or_else(|| error!(Format, "there is no operator `{name}`"))?)
            }
        })
    }
}
